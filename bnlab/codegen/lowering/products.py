"""Any matrix product: batched, transposed, with sizes and weights that arrive at run time."""

from bnlab.codegen.expr import Size, all_of, ceil_div
from bnlab.codegen.lowering import elementwise
from bnlab.codegen.lowering.epilogue import EpilogueWriter, Term, epilogue_of, headers_for, title_of
from bnlab.codegen.lowering.fusion import Group
from bnlab.codegen.lowering.kernel import BATCH, THREADS, Context, KernelBuilder, offset, tasks_for
from bnlab.codegen.operators.dims import dense_strides, product
from bnlab.codegen.operators.work import Operand, Product
from bnlab.codegen.program import Launch, MatrixProduct, Strategy
from bnlab.dtypes import FLOAT32, FLOAT64

_TILE = 64  # CUDA: a block's square of the result
_ROWS = 4  # CPU: rows that share each load of b
_PRODUCTS_PER_TASK = 1 << 16
_LIBRARY_FROM = {"cuda": 1 << 24, "cpp": 1 << 20}  # multiplications


def strategies(group: Group, context: Context) -> tuple[Strategy, ...]:
    work, out, memory = group.head, group.out, context.memory
    assert isinstance(work, Product)
    (a, b), k = work.operands, work.k
    *batch, m, n = out.shape
    a_strides, b_strides = a.strides, b.strides
    if not any(stride != 0 for stride in b_strides[:-2]) and a_strides == dense_strides((*batch, m, k)):
        batch, m = [], product((*batch, m))  # one matrix for the whole batch, which is then just more rows
        a_strides, b_strides = dense_strides((m, k)), b_strides[-2:]

    kernel = KernelBuilder(context, out.dtype)
    epilogue = epilogue_of(group, context)
    text: dict[str, object] = {"epilogue": title_of(epilogue.terms)}
    for name, operand, strides in (("a", a, a_strides), ("b", b, b_strides)):
        kernel.pointer(memory[operand.tensor], name)
        start = offset(BATCH, batch, strides[:-2])
        text[name] = [kernel.size(size, operand=True) for size in (start, *strides[-2:])]
    text["statements"] = EpilogueWriter(kernel, out.shape, out.rank - 1).statements(epilogue.terms)
    kernel.pointer(memory[out], "y", written=True)
    batches = product(batch)
    text["sizes"] = {name: kernel.size(size) for name, size in {"m": m, "k": k, "n": n}.items()}
    headers = [*headers_for(context), "sums.h"]
    if context.target == "cuda":
        blocks: Size = batches * ceil_div(m, _TILE) * ceil_div(n, _TILE)
        launch = kernel.launch("product.cu", "product", blocks, THREADS, headers, tile=_TILE, **text)
        why = f"{_TILE} x {_TILE} tiles in shared memory"
    else:
        pieces = batches * ceil_div(m, _ROWS)
        tasks = tasks_for(pieces, out.size * k, _PRODUCTS_PER_TASK)
        text.update(pieces=kernel.size(pieces), rows=_ROWS)
        launch = kernel.launch("product.cpp", "product", tasks, 1, headers, **text)
        why = "the weights aren't one constant matrix, so they are read where they lie"
    tiles = Strategy("tiles", why, (*epilogue.prepare, launch))
    if batch or not context.library or out.dtype not in (FLOAT32, FLOAT64):
        return (tiles,)

    transposed = a_strides != dense_strides((m, k)), b_strides != dense_strides((k, n))
    launches: list[Launch | MatrixProduct] = [
        MatrixProduct(memory[a.tensor], memory[b.tensor], memory[work.out], m, k, n, *transposed)
    ]
    if group.stages:
        first = Term("Epilogue", "{0}", (Operand.over(work.out, out.shape),), ("product",))
        launches += [*epilogue.prepare, elementwise.launch([first, *epilogue.terms], out, context)]
    large = all_of(m * k * n >= _LIBRARY_FROM[context.target])
    return Strategy(
        "library", "a large product goes to BLAS or cuBLAS", tuple(launches), preferred=large
    ), tiles
