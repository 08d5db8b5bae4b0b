"""What generated functions are made of.

In a template, `{a|b}` is a choice and `$name` is a hole. A hole that `expressions.py` knows is filled with an
expression of that sort; any other, with one of its own templates here. The first array or list in a template is its
*subject*: `$it` repeats it, `$like` has its type, and `$fit` broadcasts to its shape. What NumPy rejects is drawn
again, so a template need not mind shapes and dtypes.
"""


def _rules(text):
    """Templates are set apart by line ends or by ` ;; `. In one, `\\n` starts a line."""
    return [rule.strip().replace("\\n", "\n") for line in text.strip().splitlines() for rule in line.split(" ;; ")]


VIEWS = _rules(r"""
    $place[$slice] ;; $place[$slice] ;; $place[$basic_key] ;; $place[$basic_key] ;; $place[$index] ;; $place.T
    $place[::-1] ;; $place[1:] ;; $place[:-1] ;; $place[..., $slice]
    {np.flip|np.transpose|np.atleast_2d|np.asarray}($place) ;; np.{swapaxes|moveaxis}($place, 0, -1)
    {np.array_split($place, 2)[1]|np.einsum('ii->i', $place)|np.expand_dims($place, 0)|$place.view()|$place.real}
    $place.{ravel()|reshape(-1)|reshape(-1, 1)|reshape($it.shape[::-1])}
""")

ARRAYS = _rules(r"""
    $view ;; $view ;; $array[$basic_key] ;; $name[$fancy_key] ;; $name[$fancy_key] ;; $array.T
    $array $operator $fit ;; $array $operator $fit ;; $array $operator $array ;; $scalar $operator $array
    $array {+|-|*} $fit ;; $array {+|-|*} $array ;; $array * $fit + $fit ;; $array $comparison $fit
    $integers $bitwise $fit ;; {-|+|~|abs}($array) ;; $array ** {2|3|0|1|2.0} ;; abs($floats) ** {0.5|1.5|-1|$fit}
    np.$unary($array) ;; np.$unary($floats) ;; np.$binary($array, $fit) ;; np.{sqrt|log|log1p}(abs($array) + 1)
    np.where($array $comparison $fit, $fit, $fit) ;; np.where($mask, $array, $scalar) ;; np.clip($array, $fit, $fit)
    $array.$reduction(axis=$axis{||, keepdims=True}) ;; $name {-|*|/} $it.$reduction(axis=$axis, keepdims=True)
    $array.{cumsum|cumsum|cumprod}({|axis=$axis}) ;; np.{maximum|minimum}.accumulate($array, $axis)
    $array @ $array ;; $matrix @ $vector ;; $matrix @ $it.T ;; $matrix.T @ $fit ;; np.dot($array, $array)
    np.{outer|subtract.outer|convolve}($vector, $vector) ;; $vector[:, None] $operator $vector
    np.einsum({'ij,ij->i'|'ij,kj->ik'|'ij,ij->ji'|'ii,ij->j'}, $matrix, $fit)
    np.concatenate([$array, $array]{|, axis=$axis}) ;; np.{stack|hstack|vstack|column_stack}([$array, $fit])
    np.append($vector, $scalar) ;; np.{delete($name, $index, 0)|insert($name, $index, $scalar, 0)}
    np.roll($array, $int{|, $axis}) ;; np.{repeat|tile}($array, {2|$count}) ;; np.pad($array, {1|(0, 2)|$count})
    np.diff($array, axis=$axis) ;; np.{tril|triu|diag}($array{|, 1|, -1}) ;; np.sort($array, $axis)
    np.argsort($array, kind='stable') ;; np.{flatnonzero|argwhere}($mask) ;; np.take($name, $indices{|, axis=0})
    np.take_along_axis($name, np.argsort($it, kind='stable'), -1) ;; np.searchsorted(np.sort($vector), $array)
    np.bincount($indices_of_any{|, minlength=4}) ;; np.broadcast_to($array, (2, *$it.shape)) * 1
    $array.{copy()|flatten()|reshape(-1)|reshape(1, -1)|mT} ;; $array.astype($dtype) ;; np.{real|imag|conj}($array) * 1
    np.{zeros|ones}({$name.shape|len($name)|$count|(2, $count)}{|, $dtype}) ;; np.{zeros|ones}_like($array)
    np.full({$name.shape|$count}, $scalar) ;; np.full_like($array, $scalar) ;; np.eye(len($name))
    np.arange({len($name)|$count|$int, $int|$int, -2, -1}) ;; np.linspace($scalar, $scalar, {len($name)|$count})
    np.array([$scalar, $scalar{|, $scalar}]) ;; np.array({[1, -2, 3]|[0.5]|[[1.5], [-2.0]]})
    $array if $test else $like ;; $name if $test else $like ;; (lambda u: u $operator u[::-1])($array)
    $list[$position] * 1 ;; $list[$position] {+|*} $array ;; np.{stack|concatenate|hstack}($list)
    np.array([{u * 2|u.sum()|u + $scalar} for u in $array[:4]{| if u.sum() > 0}] + [$it[0]], float)
""")

RARER_ARRAYS = _rules(r"""
    np.{nansum|nanmax|nanmin|nanmean|nanprod|ptp|median|count_nonzero|average|linalg.norm}($array, axis=$axis)
    np.{nancumsum|gradient|flip|sort|trapezoid|squeeze|expand_dims}($array, axis=$axis) ;; np.rot90($matrix) * 1
    $array.$reduction(axis={(0, 1)|(0, -1)|()}) ;; $array.{sum|prod|mean|cumsum}($axis, $dtype)
    $array.{max|min|sum}($axis, initial={0|1}{|, where=$it > 0}) ;; np.{add|maximum|logical_or}.reduce($array, $axis)
    np.{isclose|copysign|arctan2|heaviside|float_power|logical_xor|gcd|floor_divide}($array, $fit)
    np.{cbrt|sinh|arcsinh|exp2|log2|reciprocal|signbit|isinf|round|fix|sinc|deg2rad}($array)
    np.select([$array > 0, $it < $fit], [$fit, $fit], $scalar) ;; np.choose($integers % 2, [$fit, $fit])
    np.{inner|kron|vdot|vecdot|correlate|polyval|isin|setdiff1d}($array, $array) ;; np.tensordot($array, $array, {0|1})
    np.interp($floats, {[-1, 0, 2]|np.arange(3)}, [$scalar, 1.0, $scalar]) ;; np.digitize($array, [-1, 0, 1])
    np.{compress|extract}($mask.ravel(), $array) ;; np.{resize($array, $count)|trim_zeros($vector) * 1}
    np.{unique|ediff1d|diagflat|cumulative_sum}($vector) ;; np.{nonzero|where}($mask)[{0|-1}]
    np.{array_split($array, 2)|split($array, [$int])|meshgrid($vector, $vector)|broadcast_arrays($array, $fit)}[-1] * 1
    np.pad($array, {1|2|$count}, {'edge'|'reflect'|'wrap'|'symmetric'|constant_values=$scalar})
    np.repeat($name, np.arange(len($it)) % 3, 0) ;; np.{delete($name, $slice_object, 0)|diff($array, 2)}
    np.lib.stride_tricks.sliding_window_view($array, 2, $axis).{sum|max}(-1) ;; $matrix.diagonal({|1|-1}) * 1
    np.take($array, $integers % 9, mode={'clip'|'wrap'}) ;; $name[np.ix_($indices, [0])] ;; np.tri($count, len($name))
    np.array($array, {ndmin=2|order='F'|dtype=$dtype}) ;; np.{ascontiguousarray|asfortranarray}($array) * 1
    np.array([*{sorted|reversed}(np.nan_to_num($vector[:4])), $it[0]]) ;; np.block([$array, $array])
""")

SCALARS = _rules(r"""
    $name[$element] ;; $name[$element] ;; $array[$element] ;; $array.$reduction() ;; $array.$reduction()
    $array.sum() ;; $name[$it $comparison $fit].{sum|sum|max}() ;; $name[$slice].sum() ;; $vector @ $fit
    $scalar $operator $scalar ;; $scalar {+|-|*} $scalar ;; $int $operator $int ;; {-|abs}($scalar) ;; $int ;; $test
    np.$unary($scalar) ;; np.$binary($scalar, $scalar) ;; float($scalar) ;; $dtype($scalar)
    math.{sin|tanh|atan|fabs|sqrt|exp}($scalar) ;; np.{linalg.norm|trace|count_nonzero|median|nansum}($array)
    $typed if $test else $like ;; {min|max}($typed, $like) ;; $typed {and|or} $like
    {min|max}($vector) ;; float(sum({$vector[:9]|u * u for u in $vector[:9]|np.sum(u) for u in $list}))
    np.array($scalar) ;; np.clip($scalar, $scalar, $scalar) ;; round($scalar{|, 1}) ;; $scalar ** 2
    $scalar $bitwise $scalar ;; [$typed, $like, $like][$int % 3] ;; dict(enumerate([$typed, $like]))[int($int) % {2|3}]
    $array.flat[$int] ;; np.{allclose|array_equal}($array, $fit) ;; math.{floor|isnan|log|copysign}($scalar{|, 1})
    np.sum($list[$position]) ;; np.where($test, $scalar, $scalar) ;; divmod($scalar, $scalar)[{0|1}]
""")

INTS = _rules(r"""
    len($array) ;; len($list) ;; $array.{size|shape[-1]} % 5 ;; $int {+|-} $int ;; $int {%|//|*} {2|3|-2} ;; -$int
    int($test) ;; int($mask.sum()) % 4 ;; {int|math.floor|math.ceil|round}(float(np.tanh($scalar)) * 2.7)
    {min|max}(int($int), {0|1|2}) ;; $array.{argmax|argmin}() % 4 ;; abs($int) ;; $int {&|^} 3
""")

TESTS = _rules(r"""
    $scalar $comparison $scalar ;; $scalar {>|<} {0|0.3|-0.6|1} ;; $name[$element] {>|<} {0|0.3} ;; $array.sum() > 0.1
    $int $comparison $int ;; $int % 2 ;; $int % 2 == 0 ;; $mask.{any|all}() ;; len({$array|$list}) > {0|1|2|3}
    not $test ;; $test {and|or} $test ;; {-1|$int} < $scalar <= {1|$scalar} ;; np.{isnan|isfinite}($scalar)
    $int in {(0, 2)|range(1, 3)} ;; {any|all}(u > 0 for u in $vector[:5]) ;; $name is {|not }$name ;; $list
""")

# Statements that write to memory, or else leave every variable its type.
WRITES = _rules(r"""
    $part = $fit ;; $part = $fit ;; $part = $fit ;; $part $update $fit ;; $part $update $fit ;; $place_name $update $fit
    $place_name $update $it[::-1] ;; $place[1:] {=|+=|-=} $it[:-1] ;; $place[:-1] {=|+=|*=} $it[1:]
    $place[...] = $fit
    $place[1:-1] = $it[2:] {+|-} $it[:-2] ;; $place[:] = $it{[::-1]|.T|[0]} ;; $place[$element] {=|+=} $scalar
    $place[$index], $it[$index] = $it[$index], $it[$index] ;; $place[$it $comparison $fit] {=|+=|*=} $scalar
    np.$binary($place, $fit, out={$it|$it[::-1]}) ;; np.{add|multiply}($place, $fit, out=$it, where=$it > $fit)
    np.{add|add|subtract|maximum}.at($place, $indices, $scalar) ;; np.copyto($place, $fit{|, where=$it > 0})
    $place.{fill($scalar)|sort()} ;; np.fill_diagonal($place, $scalar) ;; $place.flat[$int] = $scalar
    $place[$index], $it[$index] = $vector[:2] ;; $place.flat[$slice] = $scalar ;; $place @= $matrix
    np.{matmul($matrix, $array|clip($array, 0, 1}, out=$place) ;; np.{sum|max}([$place, $like], 0, out=$it)
    np.put_along_axis($place, $it.argmax($axis, keepdims=True), $scalar, $axis) ;; np.place($place, $it > 0, $scalar)
    np.cumsum($place, axis=0, out=$it) ;; np.put($place, $indices, $scalar) ;; np.putmask($place, $it > 0, $scalar)
""")

ASSIGNMENTS = _rules(r"""
    $variable = $like ;; $variable = $like ;; $variable = $like ;; $variable = $like ;; $variable = $like
    $variable = $it {+|-|*} $fit ;; $number {+=|-=|*=} $scalar ;; $counter {+=|-=} {1|2|int($test)}
    $variable = [$twin, $it][$int % 2] ;; $variable = $twin if $test else $it ;; $variable = $list[$position]
    $variable = $view ;; $variable = $twin[$slice] if $test else $it[$slice]\n$it[$index] += 1
    $variable = $twin ;; $variable = $twin[{::-1|1:|...}] ;; $swap ;; $swap
""")

LIST_CHANGES = _rules(r"""
    $list.append($item) ;; $list.append($item) ;; $list.append($item) ;; $list[$position] = $item
    if len($list) > {0|1}:\n    $it.pop({||0}) ;; $list.{extend([$item, $item])|insert($int, $item)|reverse()}
    $list += [$item] ;; $list = {$it[1:] + [$item]|$it[::-1]|$it[:3] + $it[-1:]|[u * 2 for u in $it]}
    if len($list) > 1:\n    del $it[$position] ;; $list.{clear()|appendleft($item)|rotate()}
    $list.extend(u for u in [$item, $item] if np.sum(u) > 0) ;; $list[-1] += $it[0]
""")

EFFECTS = _rules(r"""
    print({$int|$int, bool($test)|'at', $array.shape|'%d of %s' % ($int, $int)}) ;; assert $test or $test or $test
    if $test and $test:\n    raise {ValueError|KeyError|ArithmeticError}({|'no'|$int})
    {np.random.rand()|print(np.random.randint(9))|print(np.random.randint($int + 1))}
""")
OUTER_CHANGES = _rules(r"""
    outer.count += {1|int($int)} ;; outer.seen.append({int($int)|outer.count})
""")

# Statements that pass on the samples, and fail on other numbers or sizes.
HAZARDS = _rules(r"""
    $place[{n|n + 2|2 * n|$int + 3}] {=|+=} $scalar ;; $place[[0, {n|$int + 2}]] = $scalar ;; $place[:n] = $it[:2]
    $number += $name[{n|-n - 2|$int * 2}].sum() ;; $number += $name[$it > {0|1}].{max|min}() ;; $list.pop()
    $number += {1 /|7 //|7 %} {int(n)|int($int)|float(s)|(len($name) - 2)} ;; $number += math.{sqrt|log}({s|$scalar})
    $number += int($name[$element]) ;; $number += $name.reshape({2|n}, -1).sum() ;; $number += [0.5, 2.0, s][$int]
    $number += np.linalg.{cholesky|inv}(np.eye(2) * {s|n})[0, 0] ;; $number += dict(enumerate([1.0, s]))[int(n)]
    $number += np.sum($list[$int]) ;; $number += len(np.zeros({n|$int - 1})) ;; $number += ($name[:n] * $it[:3]).sum()
""")
RAISES = _rules(r"""
    if $test:\n    raise {Stuck($int)|Stuck(int($int))|KeyError($int)|ValueError('bad %d' % $int)|IndexError}
    assert $test{|, 'failed'|, $int}
""")
# `$0` is the error.
HANDLERS = _rules(r"""
    except $caught: ;; except $caught: ;; except $caught as $0:\n    print($0) ;; except Stuck as $0:\n    print($0.at)
    except $caught as $0:\n    print({type($0).__name__|'caught: %s' % $0|isinstance($0, LookupError)})
""")
RAISES_AGAIN = _rules(r"""
    raise ;; if $test:\n    raise ;; raise {Stuck($int)|ValueError('again')}{| from None}
""")
MANAGERS = _rules(r"""
    Logged({|$caught}) ;; contextlib.suppress($caught) ;; rolled_back($place) ;; Logged(), contextlib.suppress($caught)
""")
# What a recursive call is given for the array `$it`.
DESCENTS = _rules(r"""
    $it ;; $it ;; $it[{1:|:-1|::-1|::2}] ;; $it[:len($it) // 2] ;; $it[len($it) // 2:] ;; {$it.copy()|np.roll($it, 1)}
""")

# `$0` and `$1` are new variables.
LOOPS = _rules(r"""
    for $0 in range($count): ;; for $0 in range($count): ;; for $0 in range({2|3|$int, $int|$count, 0, -1|0, 5, 2}):
    for $0 in $array[:4]: ;; for $0 in $place[:4]: ;; for $0, $1 in enumerate($place[:4]): ;; for $0 in $list[:3]:
    for $0, $1 in zip($array, $array[:3]): ;; for $0 in reversed(range($count)):
    for $0 in {reversed($place[:3])|$place.T[:3]|$array.flat[:4]|np.flatnonzero($mask)[:3]|($typed, $like)}:
    for $0, $1 in {np.ndindex($count, 2)|zip($list[:3], $list[1:])|((u, u * 2) for u in $array[:3] if u.sum() > 0)}:
""")
LONG_LOOPS = _rules(r"""
    for $0 in range(len($name)): ;; for $0 in range(1, len($name)): ;; for $0 in $place: ;; for $0 in range({12|40}):
""")

MACROS = {
    "operator": ["{+|-|*|+|-|*|/|//|%}"],
    "bitwise": ["&", "|", "^", "<<", ">>"],
    "update": ["{+=|+=|-=|*=|/=|//=|%=|^=}"],
    "comparison": ["{<|>|<=|>=|<|>|==|!=}"],
    "unary": [
        "{sin|cos|tanh|exp|abs|square|negative}",
        "{sin|tanh|sqrt|log|sign|floor|ceil|rint|trunc|arctan|expm1|isnan|isfinite|logical_not|nan_to_num}",
    ],
    "binary": ["{add|subtract|multiply|maximum|minimum}", "{maximum|minimum|fmax|fmod|hypot|logaddexp|logical_and}"],
    "reduction": ["{sum|sum|mean|max|min}", "{sum|prod|var|std|any|all|argmax|argmin}"],
    "axis": ["{0|0|-1|1}"],
    "count": ["{2|3}", "$int % 4", "$int % 4", "$int % 3 + 1"],
    "index": ["{0|-1|1}", "$int % len($it)", "$int % len($it)", "{$int|-1 - $int % len($it)}"],
    "last_index": ["{0|-1}", "$int % $it.shape[-1]"],
    "element": ["$index", "$index, $last_index", "$index, 0, $last_index"],
    "slice": ["{1:|:-1|::-1|::2|1::2|:2|-2:|1:-1|:|:0:-1|::-2}", "{$int:|:$int|$int:$int|$int::-1|:$int:2|::$count}"],
    "basic_key": _rules("""
        $slice ;; $index ;; $slice, $slice ;; :, $last_index ;; $index, $slice ;; ..., $last_index ;; $slice, None
        {None|...|None, $slice} ;; $slice, $slice, $last_index
    """),
    # In C order, since the layout of an index decides which of two writes to one place NumPy keeps.
    "indices": ["{[0, -1]|[1, 1, 0]|[0]}", "$integers[:5][..., :5].copy() % len($it)", "np.arange(len($it))[$slice]"],
    "slice_object": ["slice({1, None|None, $int|None, None, 2})"],
    "indices_of_any": ["$integers.ravel() % 4"],
    "fancy_key": _rules("""
        $it $comparison $fit ;; $it $comparison $fit ;; $mask ;; $indices ;; $indices ;; $indices, $slice
        :, {[0, 0]|[-1, 0]|$mask} ;; $indices, {0|[-1]|$last_index} ;; np.array($index) ;; $indices, :, 0
    """),
    "part": ["$place[$basic_key]", "$place[$basic_key]", "$place[$slice]", "$place[$element]", "$place[$fancy_key]"],
    "caught": ["{Exception|Exception|IndexError|ValueError|LookupError|ArithmeticError|AssertionError}", "$classes"],
    "classes": ["({IndexError|LookupError}, {ValueError|ArithmeticError|ZeroDivisionError|Stuck})"],
    "position": ["{0|-1|-1}", "$int % len($it)"],
}
