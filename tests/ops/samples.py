"""The table of samples: one line of NumPy each, on the variables of `worlds.py`. Its last expression is the result.

After `#` come a row's marks:
    flat     the gradient is not checked: it has a kink or none at these values
    fixed    it needs concrete sizes or numbers
    f64      only the plain float64 world applies
    raises   NumPy raises, in the float64 world
    views    it writes through a view
    >=2.x    an older NumPy lacks the function, or differs in a corner
    -world   in that world the library fails or loses digits by accident
"""

import operator
from dataclasses import dataclass

from numpy_versions import has_numpy
from tostatic_runtime.ops.primitives.elementwise import UFUNCS


@dataclass(frozen=True)
class Sample:
    code: str
    marks: frozenset[str]


def _each(row, names):
    return map(row.format, names.split())


def _ufunc_row(ufunc):
    name = ufunc.__name__
    if name == "isnat":
        return "np.isnat(p)  # raises"
    if name in ("spacing", "nextafter"):
        return f"np.{name}({', '.join('pq'[: ufunc.nin])})  # flat f64"
    if not any("d" in types for types in ufunc.types):
        return f"np.{name}({', '.join(['j', 'j[0] + 1'][: ufunc.nin])})"
    special = {"arccosh": "p + 1", "ldexp": "x, j", "power": "p, v", "float_power": "p, v"}
    positive = name.startswith(("log", "sqrt", "arc")) and ufunc.nin == 1
    return f"np.{name}({special.get(name) or ('p' if positive else 'x' if ufunc.nin == 1 else 'x, v')})"


ARITHMETIC = ["+", "-", "*", "/", "//", "%", "**"]
COMPARISONS, BITWISE = ["==", "!=", "<", "<=", ">", ">="], ["&", "|", "^", "<<", ">>"]

TABLE = {
    "ufuncs": "\n".join(map(_ufunc_row, sorted(UFUNCS, key=operator.attrgetter("__name__")))),
    "operators": "\n".join(
        [
            *(f"p {op} v, 2 {op} p, p {op} f, s {op} p, p {op} [1, 2, 3, 4]" for op in ARITHMETIC + COMPARISONS),
            *(f"j {op} j[0], 3 {op} j, j {op} k, mask {op} mask[0]" for op in BITWISE),
            *(f"r = p; p {op}= v; r" for op in ARITHMETIC),
            *(f"r = j; j {op}= k; r" for op in BITWISE),
        ]
    )
    + """
        -x, +x, abs(x), operator.abs(s), ~j, ~mask
        divmod(x, v), divmod(7, j + 1)
        x ** 2, x ** 3, p ** 0.5, p ** -1, x ** 1, x ** 0, s ** 2, 2.0 ** x, pow(x, k)
        r = s; r += 1; r, s
        r = z; r += s; r is z
        r = x; x @= np.outer(v, w); r
        j += p  # raises
        v += x  # raises
        x == None, x != None  # flat
        x + u  # raises
        x * np.float32(2), x * np.float64(2), x + j, x + mask, j / k, j * f
        j.astype(np.uint8) + 300  # raises
        j.astype(np.uint8) < -1, j.astype(np.int8) == 1000
        c * c + 1j, c.real, c.imag, c.conj(), abs(c), np.angle(c), np.real(x), np.imag(x), x.conjugate()  # flat
        c.real = 1; c.imag[1:] = v[1:]; c  # flat views
    """,
    "python numbers": "\n".join(
        [
            *(f"k {op} n, n {op} 2, f {op} k, 2 {op} f, (k > 0) {op} (n > 0)" for op in ARITHMETIC + COMPARISONS),
            *(f"-n {op} k, 1 {op} n, (k > 0) {op} (n > 0)" for op in BITWISE),
            *(f"n {op} (k - k)  # raises" for op in ["/", "//", "%"]),
            *_each("math.{}(p[0, 0])", "sqrt exp exp2 expm1 log log2 log10 log1p cbrt fabs"),
            *_each("math.{}(s)", "sin cos tan asin acos atan sinh cosh tanh asinh atanh"),
            *_each("math.{}(s)", "erf erfc gamma lgamma degrees radians floor ceil"),
            *_each("math.{}(v[0], v[1])", "atan2 hypot copysign fmod isclose"),
        ]
    )
    + """
        -k, +f, abs(-f), abs(-k), ~k, -(k > 0), divmod(-n, k), k ** -1, f ** -2
        (-n).bit_count(), i[0].bit_count()
        r = k; r += 1; r *= f; r, k
        (f - f) ** -1  # raises
        (f + 1e200) ** 2  # raises
        n << -k  # raises
        float(s), int(s * 10), bool(s), complex(s, f), float(k), bool(v[:1]), float(z)  # flat
        round(f * 7), round(s * 9), round(f, 1), round(s, 2), (f * 0).is_integer()  # flat >=2.3
        math.isnan(s), math.isinf(s), math.isfinite(s), math.acosh(p[0, 0] + 1), math.log(f, 3), math.pow(f, s)
        math.dist(v, w), math.prod([s, f]), math.prod(v), math.gcd(k, 6), math.hypot(s), math.trunc(f)  # fixed
        math.gcd(i[0].astype(np.uint64), k), math.lgamma(-f * math.inf), math.floor(i[0] + 2**60)  # flat
        math.sqrt(-f)  # raises
        math.log(f - f)  # raises
        math.exp(f * 1e4)  # raises
        math.pow(-f, f)  # raises
        np.float32(s), np.float64(x), np.int8(k), np.bool_(f), np.complex128(s), np.float16(f), np.uint8(j)  # flat
        np.int16(k), np.int32(f), np.int64(k), np.uint16(k), np.uint32(k), np.uint64(k), np.complex64(f)
        np.longlong(k), np.ulonglong(k), np.complex128(f, k)
        np.uint8(-k)  # raises
    """,
    "subscripts": """
        x[1], x[-1, 2], x[:, 1], x[1:, ::2], x[::-1, 3:0:-2], x[...], x[None, ..., None], x[1, 2, ...], x[()]
        x[k], x[k, k], x[:k], x[k:, ::-k], x[-k:n], x[np.int64(1)], x[i[0]]
        x[np.array(k)], x[np.array(k), 1:], z[()], z[...], z[None], s[...], s[None]
        x[i], x[:, i], x[i, i], x[i[:, None], i], x[[0, 0, 2]], x[[]], x[1, i], x[i, 1:], x[[k, 0]]
        t[:, i, i], t[i % 2, :, i], t[0, :, i], t[..., i], t[:, None, i], t[i % 2, None, i], t[:, 1, i], t[1, ..., i]
        x[mask], x[mask[:, 0]], x[:, mask[0]], t[:, mask], t[1, mask], x[mask[:, 0], 1]
        x[True], x[False], v[k > 1], z[z > -9]
        x[n + 9]  # raises
        x[i + 9]  # raises
        x[0, 0, 0]  # raises
        x[f]  # raises
        x[mask[0]]  # raises
        x[::k - k]  # raises
        x[1] = v; x
        x[:, 1] = s; x[0, 0] = f; x[-1] = 2; x
        x[k:, ::k] = y[k:, :1]; x[k, k] = z; x
        x[1:] = x[:-1]; x[:] = x[::-1]; x
        x[0] = v[None, None]; x[1] = [1, s, 3, 4]; x
        x[i] = v; x
        v[i] = y.ravel()[:5]; v
        x[:, i] = u[:, None]; x
        t[i % 2, :, i] = u; t
        t[:, i, i] = s; t[1, :, [0, 3]] = x.T[:2]; t
        x[i] += 1; x[:, 1:] *= 2; x[0, 0] -= s; x
        x[mask] = 0; y[mask] = s; t[:, mask] = f; x, y, t
        x[mask[:, 0]] = v; x
        x[mask] = y[mask] * 2; x
        j[0] = v * 9; mask[0] = v; j, mask
        z[...] = s; z[()] += 1; z
        x[0] = u  # raises
        v[k] = w[:1]  # raises >=2.4
        x[mask] = y[mask][None]  # raises
        s[...] = 1  # raises
        x.flat[5], x.flat[1:7:2], x.flat[i], x.flat.copy()
        x.flat[::5] = u; y.flat = [1, 2]; x, y
        v.flat = u[:0]; w.flat[1:] = u; v, w
    """,
    "ufunc keywords": """
        np.add(x, v, out=y) is y, np.exp(v, w) is w, y, w
        np.add(v, 1, out=x), np.multiply(s, 2, out=z)
        np.divide(x, p, out=np.zeros_like(x), where=mask)
        np.add(j, j, dtype=np.float32), np.sqrt(x * x, dtype=float), np.add(x, x, out=j, casting="unsafe")  # flat
        np.matmul(x, v, out=u), np.dot(x.T, u, out=w)
        np.sum(x, 0, None, v), np.clip(x, 0, 1, x), np.cumsum(y, 1, out=y), np.std(t, 0, out=p)
        np.sum(x, 1, out=v)  # raises
        np.divmod(x, v), np.modf(x * 5)
        np.add.reduce(x), np.maximum.reduce(t, (0, 2), keepdims=True), np.logical_and.reduce(mask, 1)
        np.logaddexp.reduce(x, 1), np.multiply.reduce([v, w])
        np.add.accumulate(x), np.multiply.accumulate(x, 1), np.maximum.accumulate(v), np.minimum.accumulate(t, -2)
        np.subtract.outer(v, u), np.multiply.outer(x, s), np.less.outer(u, x)
        np.add.at(v, i, y.ravel()[:5]); np.subtract.at(x, (i, i), s); np.add.at(t, (0, slice(None), i), 1); v, x, t
        np.maximum.at(v, i, y.ravel()[:5]); np.minimum.at(x, i, w); np.add.at(u, k, s); v, x, u
        np.multiply.at(v, i, s); v  # flat
    """,
    "creation": """
        np.array(x), np.array([s, f]), np.array([[s, z], [k, 1.0]]), np.array([v, w]), np.array(k), np.array(v, ndmin=3)
        np.array([k, n]), np.array([s, 1], np.float32), np.array((mask, mask)), np.array([1, 2], float)  # flat
        np.asarray(x), np.asanyarray(s), np.asarray([v, [1, 2, 3, s]]), np.array(x, copy=None), np.asarray(x, x.dtype)
        np.array([k, n * 99], np.int8)  # raises
        j = j.astype(np.int8); j[0, :2] = [k, n * 99]  # raises
        np.array([v, u])  # raises
        np.array([v, s])  # raises
        np.copy(x), x.copy(), s.copy(), x.astype(float), x.astype(x.dtype, copy=False), np.astype(x, float), x.view()
        x.astype(int), x.astype(bool), s.astype(np.float32), j.astype(np.uint8)  # flat
        np.ascontiguousarray(x.T), np.asfortranarray(x), np.array(x, order="F").ravel()
        v * np.isfortran(v)
        np.array(x.T).ravel("F")
        np.zeros((k, 2)), np.ones(n, int), np.zeros(()), np.full((k, n), s), np.full(x.shape, v), np.empty(k).shape
        np.zeros_like(x), np.ones_like(s), np.full_like(j, 2.5), np.zeros_like(x, bool, shape=k), np.full_like(x, s)
        np.empty_like(x).shape, np.zeros(x.shape, order="F"), np.zeros(i[:2])  # fixed
        np.zeros(-k)  # raises
        np.zeros(f)  # raises
        x.fill(s); x
        np.arange(n), np.arange(k, n), np.arange(n, -4, -k), np.arange(n, dtype=float), np.arange(0, 1, f / 4)
        np.arange(-k), np.arange(stop=n), np.arange(3.0), np.arange(i[0], 9, 2), np.arange(f, n)
        np.linspace(s, 1, n), np.linspace(v, w, 3), np.linspace(0, f, k, False, True), np.linspace(s, 2, 1)
        np.linspace(v, w, 1, retstep=True), s.view()
        np.linspace(v, 2, n, axis=1), np.linspace(0, 10, n, dtype=int), np.logspace(s, 1, n)
        np.geomspace(p[0, 0], f, n), np.geomspace(-f, -9, k, False)  # f64
        np.eye(n), np.eye(k, n, 1, int), np.identity(k), np.tri(n, k)
        np.shape(x), np.ndim([v]), np.size(x), np.size(x, 1), x.size, x.nbytes, x.itemsize
        np.isscalar(s), np.isscalar(z), np.iscomplexobj(c), np.isrealobj(x), np.iterable(x), np.iterable(s)
        np.result_type(x, f).char == "d", np.can_cast(x, int), np.common_type(x) is np.float64, np.iinfo(j[0, 0]).bits
        np.finfo(s).bits
        np.r_[v, s, 1], np.r_[0:n, k], np.c_[v, w], np.c_[x, u], np.r_[0:1:5j]
        np.mgrid[0:k, 1:2:3j], np.mgrid[:n], tuple(np.ogrid[:k, :n])
        np.meshgrid(v, u), np.meshgrid(v, u, w, indexing="ij", sparse=True), np.indices((k, 3)), np.ix_(i, mask[0])
        np.indices((-k, 2))  # raises
    """,
    "shaping": """
        x.reshape(-1), x.reshape(4, -1), np.reshape(t, (-1, 4)), x.reshape(k, -1), x.reshape((1, -1, 2)), s.reshape(1)
        x.reshape(x.shape[0], -1), x.reshape(-1, 2, order="F"), x.ravel(), np.ravel(s)
        x.flatten("F"), x.flatten()
        v[::2].ravel(), v[::2].reshape(-1), x.T.ravel(), np.ascontiguousarray(x)
        x.reshape(5, -1)  # raises
        x.reshape(n, n)  # raises
        x.T, t.mT, np.transpose(t, (1, -1, 0)), t.transpose(1, 0, 2), t.transpose(), np.transpose(s), v.T
        np.swapaxes(t, 0, -1), t.swapaxes(0, 1), np.moveaxis(t, (0, 1), (-1, 0)), np.rollaxis(t, 2, 1)
        np.linalg.matrix_transpose(x), np.matrix_transpose(t)
        np.expand_dims(x, 1), np.expand_dims(s, (0, 1)), np.squeeze(x[:1], 0), x[None].squeeze(0), np.squeeze(s)
        np.squeeze(x[:1, :1]), t[:, :1].squeeze()  # fixed
        np.squeeze(t, 0)  # raises
        np.atleast_1d(s), np.atleast_1d(v), np.atleast_2d(v, s), np.atleast_3d(x), np.atleast_3d(v)
        np.broadcast_to(v, (k, 4)), np.broadcast_arrays(v, u[:, None]), np.broadcast_shapes(x.shape, (k, 1, 1))
        np.broadcast_to(v, (4, 3))  # raises
        np.flip(t), np.flip(x, 1), np.flipud(x), np.fliplr(x), np.rot90(x), np.rot90(t, 3, (1, 2))
        np.split(x, 2, 1), np.split(v, [1, k]), np.array_split(v, 3), np.hsplit(x, 2), np.vsplit(t, 2), np.dsplit(t, 2)
        np.split(v, 3)  # raises
        np.unstack(x, axis=1)  # fixed >=2.1
        np.concatenate([x, y]), np.concatenate((x, u[:, None]), -1), np.concatenate([x, s], None), np.concatenate([v])
        np.concatenate(t), np.concatenate(t, 1), np.concatenate([v, [1, 2], i]), np.concatenate([j, j], dtype=float)
        np.concatenate([x, x.T])  # raises
        np.stack([x, y]), np.stack([v, w], -1), np.stack([s, f]), np.stack(t, 1)
        np.hstack([v, s]), np.hstack([x, y]), np.vstack([v, x]), np.dstack([x, y]), np.column_stack([u, x])
        np.hstack(x), np.vstack(x), np.vstack(t), np.column_stack(x), np.dstack(x)
        np.append(v, s), np.append(x, y, 0), np.block([[a, x], [x.T, np.eye(4)]]), np.block([v, s])
        np.diagonal(x), x.diagonal(1), np.diagonal(t, -1, 2, 1), np.diagonal(x, k), np.linalg.diagonal(t)
        np.diag(v), np.diag(u, -k), np.diag(x, 1), np.diagflat(a), np.trace(x), t.trace(1), np.linalg.trace(t)
        np.tril(x), np.triu(t, 1), np.tril(v, -k)
        np.fill_diagonal(x, s); np.fill_diagonal(a, u); x, a
        np.fill_diagonal(x, v[:0]); np.put(y, i, v[:0]); np.putmask(p, mask, v[:0]); x, y, p
        a[np.diag_indices(3)], np.diag_indices_from(a), a[np.triu_indices(3, 1)]
    """,
    "reductions": """
        np.sum(x), x.sum(0), np.sum(t, (0, -1), keepdims=True), np.sum(s), np.sum([s, f]), np.sum(x, ())
        np.sum(mask), np.sum(j.astype(np.int8)), np.sum(j, dtype=float), np.sum(x, 1, initial=s, where=mask)
        np.sum(x, 2)  # raises
        np.prod(x), x.prod(1), np.prod(t, (0, 2)), np.prod(x * mask, 0)
        np.max(x), x.max(0), np.amax(t, (1, 2)), np.min(x, 1, keepdims=True), x.min(), np.amin(v), np.ptp(x, 0)
        np.max(x, 0, initial=s), np.min(x, initial=0.5, where=mask)
        np.any(mask), mask.any(0), np.all(x, 1), mask.all(), np.count_nonzero(mask), np.count_nonzero(j, 0)
        np.argmax(x), x.argmax(1), np.argmin(t, -2, keepdims=True), x.argmin(keepdims=True), np.argmax(s)
        np.cumsum(x), x.cumsum(0), np.cumsum(mask, 1), np.cumprod(x, 1), v.cumprod(), np.cumprod(x * mask, 1)
        np.cumulative_sum(x, axis=1, include_initial=True), np.cumulative_prod(v)  # >=2.1
        np.mean(x), x.mean(0), np.mean(t, (0, 1), keepdims=True), np.mean(mask), np.mean(x, where=mask), np.mean([v, w])
        np.var(x), x.var(1, ddof=1), np.std(t, 0, keepdims=True), x.std(), np.var(x, ddof=k)
        np.var(c), np.mean(c), np.sum(c)  # flat
        np.average(x), np.average(x, 1, p[0]), np.average(x, weights=p, returned=True), np.average(v, 0, None, True)
        np.median(x), np.median(t, 1), np.median(t, (0, 2), keepdims=True), np.median(u)  # -empty
        np.median(x, 0), np.nanmedian(x, 0), np.signbit(np.median(-0.0 * abs(v)))
        np.mean(s, 0)  # raises
        np.quantile(x, 1, 1), np.quantile(v, [0, 1]), np.percentile(v, i[0].astype(np.int8))  # >=2.4
        np.quantile(np.array([-100, 100], np.int8), f), np.quantile(np.where(v > 0, np.inf, v), f * 0)  # flat
        np.nanvar(j, 1, ddof=n)  # flat
        np.nanmean(x, dtype=int)  # raises
        np.max(j, initial=s * np.nan)  # raises f64
        np.percentile(x, 30), np.quantile(t, [0, 0.45, 1], 1), np.quantile(x, f, 0, keepdims=True)
        np.quantile(x, p[0] / 9, 1)  # f64
        np.quantile(x, f + 1)  # raises
        r = np.where(mask, x, np.nan); np.nansum(r), np.nanprod(r, 0), np.nanmean(r, 1), np.nancumsum(r)
        np.nancumprod(np.where(mask, x, np.nan), 1)
        r = np.where(mask, x, np.nan); np.nanmax(r), np.nanmin(r, 1), np.nanargmax(r), np.nanargmin(r, 1)
        r = np.where(mask, x, np.nan); np.nanvar(r, 1), np.nanstd(r, ddof=1), np.nanmedian(r, 1)
        r = np.where(mask, x, np.nan); np.nanquantile(r, 0.3), np.nanpercentile(r, [20, 70], 1)  # -empty
        np.cov(x), np.cov(v, w, bias=True), np.cov(x, rowvar=False), np.cov(v)  # fixed >=2.2
        np.cov(x, aweights=abs(v) + 1)  # fixed
        np.cov(x), np.corrcoef(x.T)  # f64
        np.corrcoef(x), np.corrcoef(v, w)  # fixed
    """,
    "pointwise": """
        np.where(mask, x, v), np.where(x, 1, f), np.where(s > 0, s, 2), np.where(mask)
        np.select([mask, x > 0], [x, v], s)
        np.select([mask], [j.astype(np.uint8)], -k), np.angle(mask), np.clip(c, c[::-1] * np.nan, 1)  # flat
        np.clip(x, -0.5, 0.5), x.clip(v, None), np.clip(s, None, f), np.clip(x, v, w), np.clip(j, 1, 999), x.clip(max=0)
        np.clip(j.astype(np.uint8), -k, n * 99)  # flat >=2.1
        np.round(x * 9), x.round(1), np.around(x * 99, -1), np.round(j * 7, -1)  # flat >=2.4
        np.fix(x * 9), np.round(s, 2)  # flat
        np.sinc(x), np.sinc(s * 0), np.isposinf(x), np.isneginf(x)  # >=2.3
        np.nan_to_num(x), np.nan_to_num(np.where(mask, x, np.inf), posinf=f), np.nan_to_num(s)
        np.isclose(x, x + 1e-6), np.isclose(s, f, equal_nan=True), np.allclose(x, y), np.allclose(x, x, atol=f)
        np.array_equal(x, x), np.array_equal(x, y), np.array_equal(v, u), np.array_equal(v, x)
        np.array_equal(v, v, True)
        np.copyto(x, v); np.copyto(y, s, where=mask); x, y
        np.copyto(j, p)  # raises
    """,
    "selection": """
        np.nonzero(mask), mask[0].nonzero(), np.flatnonzero(j), np.argwhere(mask)
        np.take(x, i), x.take(i, 1), np.take(v, k), np.take(x, [7, -9], 0, mode="wrap"), np.take(v, i + 2, mode="clip")
        np.take_along_axis(x, j, 1), np.take_along_axis(x, j[:1] % 3, 0), np.take_along_axis(x, i, None)
        np.put_along_axis(x, j[:, :1], u[:, None], 1); x
        np.put(x, i * 3, v[:2]); y.put(k, s); x, y
        np.putmask(x, mask, u); np.place(y, mask, v); x, y
        np.place(x, mask, v[:0])  # raises
        np.compress(mask[0], x, 1), v.compress(mask[0]), np.extract(mask, x)
        np.trim_zeros(j[0] * (j[0] < 3)), np.trim_zeros(v * 0), np.trim_zeros(i, "b"), np.asarray_chkfinite(x)
        np.choose(j % 2, [x, v]), j.choose([s, 1, v], mode="clip")
        np.repeat(x, 2), x.repeat(k, 0), np.repeat(v, [1, 0, 2, 1]), np.repeat(x, j[0], 1), np.repeat(s, n)
        np.tile(v, 2), np.tile(x, (k, 1, 2)), np.tile(x, k), np.resize(v, (k, 3))
        np.roll(v, 1), np.roll(x, -1, 0), np.roll(x, 5), np.roll(t, (k, -7), (1, 2)), np.roll(v, 0)
        np.delete(v, 1), np.delete(x, k, 0), np.delete(x, i, 1), np.delete(v, slice(1, k))
        np.insert(v, 0, s), np.insert(x, k, u, 1), np.insert(v, [1, -1, 1], u), np.insert(x, [1], v, 0)
        np.sort(x), np.sort(x, 0), np.sort(x, None), np.argsort(x, stable=True), x.argsort(0, "stable")
        x.sort(); y.partition(1, 0); x, y
        np.partition(v, k), np.argpartition(x, 1), v.argpartition(k)
        np.searchsorted(np.sort(v), x), np.sort(v).searchsorted(s, "right"), np.searchsorted(v, w, sorter=v.argsort())
        np.digitize(x, np.sort(v)), np.digitize(s, np.sort(v)[::-1], True)
        np.bincount(i), np.bincount(j[0], v, n + 3), np.unravel_index(i, (k, 3)), np.unravel_index(k, (3, 4))
        np.bincount(i - 9)  # raises
    """,
    "products": """
        x @ y.T, x @ v, u @ x, v @ w, t @ v, u @ t, t @ y.T, a @ t, t.mT @ t, j @ j.T, mask @ mask.T, x @ [1, 2, 3, 4]
        x @ y  # raises
        x @ s  # raises
        np.dot(x, v), x.dot(y.T), np.dot(s, x), np.dot(a, t), np.dot(v, w), np.vdot(x, y), np.linalg.matmul(a, x)
        np.inner(x, y), np.inner(v, w), np.outer(u, x), np.vecdot(x, v), np.vecdot(v, w), np.linalg.vecdot(x, y, axis=0)
        np.matvec(t, v), np.vecmat(u, t)  # >=2.2
        np.linalg.multi_dot([u, x, y.T, a])  # fixed
        np.linalg.multi_dot([x, y.T, a])  # -edges
        np.vecdot(x, s)  # raises
        np.tensordot(t, x), np.tensordot(x, t, ([1], [2])), np.tensordot(v, u, 0), np.tensordot(x, y)
        np.kron(a, x), np.kron(v, a), np.cross(u, a), np.cross(x, y, axis=0), np.linalg.cross(a, a.T)
        np.einsum("ij,kj->ik", x, y), np.einsum("ij,j", x, v), np.einsum("bij,bkj->bki", t, t), np.einsum("i,i", v, w)
        np.einsum("ii", a), np.einsum("ii->i", a), np.einsum("ij->ji", x), np.einsum("ij->", x), np.einsum("i,j", u, v)
        np.einsum("...j,j->...", t, v), np.einsum("i,ij,j", u, x, v), np.einsum("ij,ij->i", x, y, optimize=True)
        np.einsum(x, [0, 1], v, [1], [0]), np.einsum("...ij,...kj", t, x), np.einsum("ij,jk", x[:, :1], y.T)
        np.einsum("ii->i", a)[:] = u; np.einsum("bii->ib", t[..., :3])[1] += s; a, t  # views f64
        np.einsum("ij,jk", x, y)  # raises
    """,
    "linear algebra": """
        np.linalg.solve(spd, u), np.linalg.solve(spd + a, x), np.linalg.solve(spd, t), np.linalg.inv(spd + a)
        np.linalg.det(a), np.linalg.slogdet(a), np.linalg.det(t[..., :3])  # f64
        np.linalg.cholesky(spd), np.linalg.cholesky(spd, upper=True)
        np.linalg.cholesky(-spd)  # raises
        np.linalg.inv(x)  # raises
        np.linalg.inv(a * 0)  # raises
        r, q = np.linalg.eigh(a); r, q * q, np.linalg.eigvalsh(spd, "U")  # f64
        l, r, q = np.linalg.svd(x, full_matrices=False); l * l, r, q * q  # f64
        l, r, q = np.linalg.svd(x.T, False); l * l, q * q, np.linalg.svdvals(t), np.linalg.svd(a).S  # f64 fixed
        np.linalg.qr(x.T), np.linalg.qr(a, "r")  # f64
        np.linalg.pinv(x), np.linalg.lstsq(x.T, v), np.linalg.lstsq(x, a)  # f64
        np.linalg.matrix_power(a, 3), np.linalg.matrix_power(spd, -2), np.linalg.matrix_power(a, 0)
        np.linalg.norm(t), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(v, 1), np.linalg.norm(v, np.inf)
        np.linalg.norm(x, "fro"), np.linalg.norm(x, 1), np.linalg.norm(t, -np.inf, (2, 1)), np.linalg.norm(v, 3)
        np.linalg.norm(v[:0], -1), np.linalg.norm(v * np.inf, -2)  # flat
        np.linalg.norm(x, 2), np.linalg.norm(x, "nuc")  # f64
        np.linalg.vector_norm(t, axis=(0, 1)), np.linalg.matrix_norm(t), np.linalg.norm(v, 0), np.linalg.norm([s, f])
    """,
    "sampled data": """
        np.pad(x, 1), np.pad(v, (k, 0), constant_values=s), np.pad(x, ((0, 1), (2, k)), constant_values=(1, f))
        np.pad(x, 2, "edge"), np.pad(v, (9, k), "reflect"), np.pad(x, 5, mode="wrap"), np.pad(v, 6, "symmetric")
        np.diff(x), np.diff(x, 2, 0), np.diff(v, prepend=s, append=w), np.diff(mask), np.ediff1d(x)
        np.gradient(v), np.gradient(x, f), np.gradient(x, np.cumsum(p[0]), axis=1)
        np.trapezoid(v), np.trapezoid(x, v), np.trapezoid(t, dx=s, axis=1), np.trapezoid(x, y, axis=0)
        np.interp(x, np.sort(v), w), np.interp(s, np.sort(u), u, f, 2), np.interp(x, v[:1], w[:1])  # f64
        np.interp(x, [-1, 0, 1], [np.inf, s, np.inf]), np.interp(x, [-np.inf, 0, 0], u)  # flat f64
        np.convolve(v, u), np.convolve(u, v, "same"), np.convolve(x.ravel(), v, "same"), np.convolve(u, v, "valid")
        np.correlate(v, u), np.correlate(v, u, "full"), np.correlate(v[:2], u, "same"), np.correlate(v, w, "same")
        np.lib.stride_tricks.sliding_window_view(v, k), np.lib.stride_tricks.sliding_window_view(x, (2, 3))
        np.lib.stride_tricks.sliding_window_view(v, n + 9)  # raises
        np.unwrap(x * 9)
        np.polyval(u, x), np.polyval([1, s], f), np.polynomial.polynomial.polyval(x, u)  # fixed -empty
        np.vander(v), np.vander(u, k, True)
        np.vander(v, -k)  # raises
        np.polyfit(v, w, 2), np.polyfit(v, x.T, 1, w=p[0])  # f64
    """,
    "scipy": "\n".join(
        [
            *_each("scipy.special.{}(x)", "erf erfc expit log_expit ndtr log_ndtr expm1 softplus"),
            *_each("scipy.special.{}(p)", "erfinv logit gamma gammaln digamma ndtri log1p entr"),
            *_each("scipy.special.{}(p, p[0])", "beta betaln xlogy xlog1py rel_entr huber"),
            *_each("scipy.special.{}(p)", "erfcx erfcinv dawsn exp1 expi j0 j1 y0 y1 i0 i1 k0 k1"),
            *_each("scipy.special.{}(f, p)", "jv yv iv kv"),
            *_each("scipy.stats.norm.{}(x, v, p)  # -complex128 -uint8 -bool", "pdf logpdf cdf sf logcdf logsf"),
        ]
    )
    + """
        scipy.stats.t.logpdf(x, p * 9, v, q), scipy.stats.t.pdf(v, k), scipy.stats.norm.logpdf(s)  # f64
        scipy.stats.gamma.logpdf(p, q * 3, scale=f), scipy.stats.gamma.pdf(v, k)  # f64 flat
        scipy.stats.beta.logpdf(p, q * 3, k), scipy.stats.beta.pdf(p, f, q), scipy.stats.gamma.pdf(p, q)  # f64
        scipy.stats.poisson.logpmf(j, p * 5), scipy.stats.poisson.pmf(j / 2, q)  # f64
        scipy.stats.multivariate_normal.logpdf(x.T, u, spd), scipy.stats.multivariate_normal.pdf(a[0], u, spd)  # f64
        scipy.special.gammainc(k, p), scipy.special.gammaincc(f, p), scipy.special.betainc(k, f, p)
        scipy.special.stdtr(n, x), scipy.special.chdtr(n, p), scipy.special.chdtrc(k, p)
        scipy.special.fdtr(k, n, p), scipy.special.fdtrc(k, n, p)
        scipy.stats.t.cdf(v, n), scipy.stats.t.sf(x, k, v), scipy.stats.chi2.cdf(x, k), scipy.stats.chi2.sf(p, n)  # f64
        scipy.linalg.toeplitz(v), scipy.linalg.toeplitz(v, u), scipy.linalg.circulant(v)
        scipy.linalg.hankel(v), scipy.linalg.hankel(u, v)
        scipy.special.fresnel(x), scipy.special.fresnel(s)[1]
        r, l = scipy.linalg.eigh(a, spd); r, l * l, scipy.linalg.eigh(a, lower=False)[1] ** 2  # f64
        scipy.linalg.eigh(a, spd, eigvals_only=True), scipy.linalg.svdvals(x), scipy.linalg.pinv(x)  # f64
        l, r, q = scipy.linalg.svd(x, False); l * l, r, q * q, scipy.linalg.eigvalsh(spd)  # f64 fixed
        scipy.linalg.solve_banded((1, 1), x + [[0], [3], [0]], v), scipy.linalg.solve_banded((0, 2), p + 1, y.T)  # f64
        scipy.special.polygamma(1, p)
        scipy.special.logsumexp(x), scipy.special.logsumexp(t, (0, 2), keepdims=True)  # -empty
        scipy.special.logsumexp([s, f]), scipy.special.logsumexp(v[:0])
        scipy.special.logsumexp(x, 1, p)  # f64
        scipy.special.softmax(x, 1), scipy.special.softmax(v), scipy.special.log_softmax(x, axis=0)  # -empty
        scipy.integrate.trapezoid(v, w), scipy.integrate.cumulative_trapezoid(x, v, initial=0)  # -bool
        scipy.spatial.distance.cdist(x, y), scipy.spatial.distance.cdist(x, y, "cityblock")  # f64
        scipy.linalg.solve_triangular(spd, x), scipy.linalg.solve_triangular(spd, u, "T", True, True)  # f64
        scipy.linalg.cholesky(spd), scipy.linalg.cho_solve(scipy.linalg.cho_factor(spd, True), u)  # f64
        scipy.linalg.solve(spd + a, u), scipy.linalg.solve(spd, x, assume_a="pos"), scipy.linalg.inv(spd + a)  # f64
        scipy.linalg.det(a), scipy.linalg.expm(a), scipy.linalg.block_diag(a, v, s)  # f64
    """,
    "fft": """
        np.fft.fft(x), np.fft.ifft(t, n, 1, "ortho"), np.fft.fft(v, 3, norm="forward")
        np.fft.rfft(x), np.fft.rfft(t, n, 0), np.fft.ihfft(v, k, norm="ortho")
        np.fft.irfft(x + 1j * y), np.fft.irfft(t, n, 1, "forward"), np.fft.hfft(v * c, 9)
        np.fft.fft2(t), np.fft.ifft2(x * c, (k, -1)), np.fft.fftn(t, axes=(2, 0)), np.fft.ifftn(x)
        np.fft.rfft2(x, (3, n)), np.fft.irfft2(x * c), np.fft.rfftn(t), np.fft.irfftn(t, (n, 3), (0, 2))
        r = x * c; np.fft.fft(r, out=r), scipy.fft.ifft(r, overwrite_x=True, workers=-1), r  # f64
        scipy.fft.fft(x, n), scipy.fft.rfft(v), scipy.fft.irfft(x, axis=0), scipy.fft.hfft(v), scipy.fft.ihfft(v)  # f64
        scipy.fft.fft2(x), scipy.fft.ifftn(t, (k, n)), scipy.fft.hfft2(x * c), scipy.fft.ihfftn(t, norm="ortho")  # f64
        scipy.fft.ifft2(x), scipy.fft.fftn(v, n), scipy.fft.irfft2(scipy.fft.rfft2(x), (3, 3))  # f64
        scipy.fft.irfftn(scipy.fft.rfftn(x, axes=0), axes=0), scipy.fft.hfftn(scipy.fft.ihfft2(x) * s)  # f64
        np.fft.fftshift(x), np.fft.ifftshift(x, 0), scipy.fft.fftshift(v), scipy.fft.ifftshift(u)
        np.fft.fftfreq(n, s), np.fft.rfftfreq(n, f), scipy.fft.fftfreq(k), scipy.fft.rfftfreq(k, s)  # f64
        np.fft.rfftn(x, axes=(1, 1)), np.fft.fftshift(x, (0, 0)), scipy.fft.irfft2(x[:, :1])  # f64
        np.fft.fft(v, n - n)  # raises
        np.fft.rfft(v * c)  # raises
    """,
    "complex": """
        r = x + 1j * y; r * c / (r[0] + 2), r ** 2, r ** -1.5, p ** r, (-p) ** c, np.sign(r)  # f64
        r = x + 1j * y; abs(r), np.angle(r), r.real * r.imag, r.conj(), np.where(mask, r, v)  # f64
        r = x + 1j * y; np.exp(r), np.log(r), np.sqrt(r), np.sin(r), np.cos(r), np.tanh(r)  # f64
        r = p + 1.5 + 0j; np.arcsin(r), np.arccos(-r), np.arccosh(-r), np.sqrt(-r), np.log(-r)  # f64
        r = v * c; r.real = w; r.imag[1:] *= u; r[k] = s; r  # f64 views
        r = v * c; r.prod(), r.cumprod(), r.std(), np.linalg.norm(r), np.vdot(r, w), np.convolve(r, u)  # f64
        r = a + 1j * spd; r @ x, np.linalg.solve(r, u), np.linalg.inv(r), np.linalg.det(r), np.linalg.slogdet(r)  # f64
        r = spd + 1j * (a - a.T); np.linalg.eigh(r), np.linalg.eigh(r, "U"), np.linalg.cholesky(r)  # f64
        r = x + 1j * y; np.linalg.svd(r, False), np.linalg.svd(r.T, False), np.linalg.qr(r.T), np.linalg.pinv(r)  # f64
        l, r, q = np.linalg.svd(x + 1j * y); l[:, :2], r, q[:2], np.round(v * c, 1)  # f64
        r = 1j * (a - a.T); scipy.linalg.expm(r + a), scipy.linalg.eigh(a + r, spd + r / 4)  # f64
        r = 1j * (a - a.T); scipy.linalg.eigh(a + r, spd + r / 4, lower=False), scipy.linalg.eigh(a + r)  # f64
        r = v * c; np.nan_to_num(r), np.interp(u, np.sort(w), r), np.corrcoef(x * c)  # f64
        r = v * c; scipy.special.erf(r), scipy.special.wofz(r), scipy.special.dawsn(r), scipy.special.exp1(r)  # f64
        r = complex(s, f); cmath.exp(r), cmath.sqrt(r), cmath.log(r), cmath.log(r, k), cmath.log10(r)  # f64
        r = complex(s, z); cmath.sin(r), cmath.cos(r), cmath.tan(r), cmath.sinh(r), cmath.cosh(r), cmath.tanh(r)
        r = complex(s, z); cmath.asin(r), cmath.acos(r), cmath.asinh(r), cmath.acosh(r), cmath.phase(r)
        cmath.atan(s * 1j + z), cmath.atanh(z), cmath.polar(s), cmath.rect(s, z), complex(s * 1j, c[0])
        cmath.isnan(s), cmath.isinf(s), cmath.isfinite(c[0])
        cmath.log(f - f)  # raises
        cmath.exp(f * 1e4)  # raises
    """,
    "generic": """
        np.unique(np.round(x)), np.unique(i, return_inverse=True, return_counts=True)  # flat
        np.unique_counts(i).counts
        np.histogram(x, 3), np.histogram(v, bins=[-1, 0, f]), np.isin(j, i), np.setdiff1d(v, w)  # flat f64
        scipy.fft.dct(x), np.hanning(n), scipy.fft.next_fast_len(n + 9), scipy.fft.prev_fast_len(n, True)  # flat f64
        np.linalg.matrix_rank(x), np.linalg.cond(a), np.lexsort((v, w))  # flat f64
        np.frexp(x), scipy.special.ellipk(p), scipy.special.struve(k, p), np.add.reduceat(v, [0, 2])  # flat
        np.pad(v, 1, "mean"), np.quantile(v, f, method="lower"), np.bitwise_or.reduce(j), math.factorial(n)  # flat f64
        scipy.stats.f.cdf(v, 3, 4), scipy.stats.rankdata(v), scipy.signal.lfilter([1], [1, f], v)  # flat f64
    """,
}


def _samples(rows):
    for row in filter(None, map(str.strip, rows.splitlines())):
        code, _, marks = row.partition("  # ")
        if all(has_numpy(mark[2:]) for mark in marks.split() if mark.startswith(">=")):
            yield Sample(code, frozenset(marks.split()))


FAMILIES = {family: list(_samples(rows)) for family, rows in TABLE.items()}
SAMPLES = [sample for samples in FAMILIES.values() for sample in samples]
