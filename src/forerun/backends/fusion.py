"""Groups a program's ops into the stages that the CPU runs. Fusing saves passes over memory, and changes no bit."""

from collections import defaultdict
from dataclasses import dataclass

from forerun.graph.ops import Add, MatMul, Op, RMSNorm, SwiGLU
from forerun.graph.program import Program


@dataclass(frozen=True)
class Projection:
    """`result` is the product, or the product + residual, or silu(gate) × the product."""

    result: Op
    product: MatMul
    residual: Op | None = None
    gate: MatMul | None = None


@dataclass(frozen=True)
class Products:
    """All the products of one input, which is normalised and quantised once for them."""

    x: Op
    norm: RMSNorm | None
    projections: list[Projection]

    @property
    def inputs(self) -> list[Op]:
        return [self.x, *(projection.residual for projection in self.projections if projection.residual)]


Stage = Op | Products


def results(stage: Stage) -> list[Op]:
    return [projection.result for projection in stage.projections] if isinstance(stage, Products) else [stage]


def fuse(program: Program) -> list[Stage]:
    users: dict[Op, list[Op]] = defaultdict(list)
    for op in program.ops:
        for operand in op.inputs:
            users[operand].append(op)

    def is_prologue(op: Op) -> bool:
        whole_row = isinstance(op, RMSNorm) and len(op.weight) == op.width
        return whole_row and all(isinstance(user, MatMul) for user in users[op])

    def can_gate(op: Op, x: Op) -> bool:
        return isinstance(op, MatMul) and op.x is x and op.bias is None and len(users[op]) == 1

    def project(product: MatMul) -> Projection:
        match users[product]:
            case [SwiGLU(MatMul() as gate, MatMul() as up) as both] if all(
                can_gate(op, product.x) for op in (gate, up)
            ):
                return Projection(both, up, gate=gate)
            case [Add(residual, right) as total] if right is product and residual in done:
                return Projection(total, product, residual)
        return Projection(product, product)

    stages: list[Stage] = []
    done: set[Op] = set()
    fused: set[Op] = set()
    for op in program.ops:
        if op in done or op in fused or is_prologue(op):
            continue
        stage: Stage = op
        if isinstance(op, MatMul):
            products = [user for user in users[op.x] if isinstance(user, MatMul)]
            norm = op.x if isinstance(op.x, RMSNorm) and is_prologue(op.x) else None
            stage = Products(norm.x if norm else op.x, norm, list(dict.fromkeys(map(project, products))))
            fused.update(products)
        stages.append(stage)
        done.update(results(stage))
    return stages
