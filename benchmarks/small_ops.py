"""What one small op costs, against NumPy: ``python -m benchmarks.small_ops``."""

import timeit
from typing import Any

import numpy as np

import parallel_device as pdev

CASES = {
    "element": "r = A[3, 4]",
    "slice": "r = A[3, :50]",
    "index array": "r = v[rows]",
    "mask": "r = v[mask]",
    "assign an element": "A[3, 4] = 1.0",
    "assign a slice": "A[3] = v",
    "assign in a large array": "L[3, 4] = 1.0",
    "in-place operator": "w += v",
    "operator": "r = v * w",
    "scalar operator": "r = s * 2.0",
    "comparison": "r = v > 0.5",
    "ufunc": "r = np.sqrt(v)",
    "where": "r = np.where(mask, v, w)",
    "method": "r = v.sum()",
    "reduction": "r = np.max(A, axis=0)",
    "product": "r = v @ w",
    "dot": "r = np.dot(A, v)",
    "join": "r = np.concatenate([v, w])",
    "copy": "r = v.copy()",
    "transpose": "r = A.T",
    "reshape": "r = v.reshape(8, 8)",
    "float": "r = float(s)",
    "len": "r = len(v)",
}
_CALLS, _REPEATS = 300, 7


def _operands(place: Any) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    v = rng.random(64)
    host = {"A": rng.random((64, 64)), "L": np.zeros((512, 512)), "v": v, "w": rng.random(64), "mask": v > 0.5}
    names = {name: place(array) for name, array in (host | {"rows": np.arange(0, 64, 3)}).items()}
    return names | {"np": np, "s": names["v"].sum(), "L": names["L"] + 1}


def _microseconds(statement: str, names: dict[str, Any]) -> float:
    # The names are the timed function's locals, so that ``w += v`` can rebind one.
    setup = "; ".join(f"{name} = names[{name!r}]" for name in names)
    return min(timeit.repeat(statement, setup, number=_CALLS, repeat=_REPEATS, globals={"names": names})) / _CALLS * 1e6


def _check(dev: pdev.ParallelDevice, statement: str, names: dict[str, Any]) -> None:
    expected = _operands(np.array)
    exec(statement, expected)
    exec(statement, names)
    for name in {"r", "A", "L", "w"} & expected.keys():
        for part in dev.unpack(names[name]) if isinstance(names[name], pdev.ParallelTensor) else [names[name]]:
            np.testing.assert_allclose(part, expected[name], rtol=1e-13, err_msg=statement)


def main() -> None:
    with pdev.ParallelDevice(2) as dev:
        placements = dev.replicate, lambda array: dev.pack([array] * len(dev))
        print(f"| Op, in µs | | NumPy | Replicated | Sharded, {len(dev)} parts that size |\n|---|---|---|---|---|")
        for kind, statement in CASES.items():
            cells = [f"{_microseconds(statement, _operands(np.array)):.2f}"]
            for place in placements:
                if kind == "float" and place is not placements[0]:  # It needs one value.
                    cells.append("")
                    continue
                _check(dev, statement, _operands(place))
                names = _operands(place)
                dev.wait()
                cells.append(f"{_microseconds(statement, names):.2f}")
            print(f"| {kind} | `{statement.removeprefix('r = ')}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
