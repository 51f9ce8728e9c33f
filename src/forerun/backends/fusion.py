"""Groups a program's ops into the stages that a backend runs. Fusing saves passes over memory, and changes no bit."""

from collections import defaultdict
from dataclasses import dataclass

from forerun.formats.gguf import Tensor
from forerun.graph.ops import Add, Apply, ExpertMatMul, Function, Gated, Given, MatMul, Norm, Op
from forerun.graph.program import Program

IDENTITY = Function("identity")


@dataclass(frozen=True)
class Projection:
    """`result` is function(product), or the product + residual, or function(gate) × the product."""

    result: Op
    product: MatMul
    residual: Op | None = None
    gate: MatMul | None = None
    function: Function = IDENTITY


@dataclass(frozen=True)
class Products:
    """All the products of one input, which is normalised and quantised once for them."""

    x: Op
    norm: Norm | None
    projections: list[Projection]

    @property
    def inputs(self) -> list[Op]:
        return [self.x, *(projection.residual for projection in self.projections if projection.residual)]


@dataclass(frozen=True)
class ExpertProducts:
    """`result` is the product, or function(gate) × the product."""

    result: Op
    product: ExpertMatMul
    gate: ExpertMatMul | None = None
    function: Function = IDENTITY

    @property
    def inputs(self) -> list[Op]:
        return self.product.inputs


Stage = Op | Products | ExpertProducts


def results(stage: Stage) -> list[Op]:
    if isinstance(stage, Products):
        return [projection.result for projection in stage.projections]
    return [stage.result if isinstance(stage, ExpertProducts) else stage]


def weights_of(stage: Products | ExpertProducts) -> list[Tensor]:
    parts = stage.projections if isinstance(stage, Products) else [stage]
    return list(dict.fromkeys(op.weight for part in parts for op in (part.gate, part.product) if op))


def profile_name(stage: Products | ExpertProducts) -> str:
    return "+".join(weight.name.removesuffix(".weight").rpartition(".")[2] for weight in weights_of(stage))


def fuse(program: Program, *, norms: bool = True) -> list[Stage]:
    """Without `norms`, the input of every product is a value of its own."""
    users: dict[Op, list[Op]] = defaultdict(list)
    for op in program.ops:
        for operand in op.inputs:
            users[operand].append(op)
    for output in program.outputs.values():
        users[output].append(Given(0, 0))  # it stands for the caller, so that the value is not fused away

    def is_prologue(op: Op) -> bool:
        whole_row = norms and isinstance(op, Norm) and len(op.weight) == op.width
        return whole_row and all(isinstance(user, MatMul) for user in users[op])

    def are_a_pair(gate: Op, up: Op) -> bool:
        return gate.inputs == up.inputs and gate.width == up.width and len(users[gate]) == len(users[up]) == 1

    def project(product: MatMul) -> Projection:
        match users[product]:
            case [Gated(MatMul(bias=None) as gate, MatMul() as up, function) as both] if are_a_pair(gate, up):
                return Projection(both, up, gate=gate, function=function)
            case [Apply(_, function) as applied]:
                return Projection(applied, product, function=function)
            case [Add(residual, right) as total] if right is product and residual in done:
                return Projection(total, product, residual)
        return Projection(product, product)

    def project_experts(product: ExpertMatMul) -> ExpertProducts:
        match users[product]:
            case [Gated(ExpertMatMul() as gate, ExpertMatMul() as up, function) as both] if are_a_pair(gate, up):
                fused.update((gate, up))
                return ExpertProducts(both, up, gate, function)
        return ExpertProducts(product, product)

    stages: list[Stage] = []
    done: set[Op] = set()
    fused: set[Op] = set()
    for op in program.ops:
        if op in done or op in fused or is_prologue(op):
            continue
        stage: Stage = op
        if isinstance(op, MatMul):
            products = [user for user in users[op.x] if isinstance(user, MatMul)]
            norm = op.x if isinstance(op.x, Norm) and is_prologue(op.x) else None
            stage = Products(norm.x if norm else op.x, norm, list(dict.fromkeys(map(project, products))))
            fused.update(products)
        elif isinstance(op, ExpertMatMul):
            stage = project_experts(op)
        stages.append(stage)
        done.update(results(stage))
    return stages
