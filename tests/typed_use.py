"""Never run: `mypy` checks here that conversion keeps a function's types. An ignore that is not needed fails too."""

from typing import assert_type

import tostatic as ts


@ts.to_static
def bare(x: float, *, digits: int = 2) -> str:
    return f"{x:.{digits}f}"


@ts.to_static(backend="numpy")
def with_options(x: float) -> str:
    return bare(x)


@ts.not_to_static
def traced(x: float) -> str:
    return bare(x)


class Model(ts.nn.Layer):
    @ts.to_static
    def bare(self, x: float) -> str:
        return bare(x)

    @ts.to_static(backend="numpy")
    def with_options(self, x: float) -> str:
        return bare(x)

    @classmethod
    @ts.to_static
    def of_class(cls, x: float) -> str:
        return bare(x)


def results_keep_their_types(model: Model) -> None:
    assert_type(bare(1.0, digits=1), str)
    assert_type(with_options(1.0), str)
    assert_type(traced(1.0), str)
    assert_type(model.bare(x=1.0), str)
    assert_type(model.with_options(1.0), str)
    assert_type(model.bare.code, str)
    assert_type(Model.bare(model, 1.0), str)
    assert_type(Model.of_class(1.0), str)
    assert_type(ts.to_static(model), Model)
    assert_type(ts.to_static(backend="numpy")(model), Model)


def wrong_arguments_are_seen(model: Model) -> None:
    bare("1")  # type: ignore[arg-type]
    with_options(1.0, digits=1)  # type: ignore[call-arg]
    traced()  # type: ignore[call-arg]
    model.bare("1")  # type: ignore[arg-type]
    model.with_options()  # type: ignore[call-arg]
