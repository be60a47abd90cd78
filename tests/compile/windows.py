"""Models of convolutions and pools. They need no PyTorch."""

import math

import numpy as np

from tests.compile.graphs import Builder


class Net(Builder):
    """A Builder that also makes the data for its inputs. Each result of `keep` is an output."""

    def __init__(self, seed=0, dtype=np.float32, opset=19):
        super().__init__(opset, dtype)
        self.rng, self.given, self.kept = np.random.default_rng(seed), [], []

    def data(self, *shape):
        return self.fed(self.random(*shape))

    def fed(self, array):
        self.given.append(array)
        return self.input(array.shape)

    def keep(self, *names):
        self.kept += names

    @property
    def proto(self):
        return self.model(*self.kept)

    def conv(self, x, inputs, outputs, kernel, op="Conv", bias=True, fed=False, **attributes):
        """With `fed`, the weights and the bias arrive at run time."""
        groups = attributes.get("group", 1)
        shape = (outputs, inputs // groups) if op == "Conv" else (inputs, outputs // groups)
        limit = (3 / max(math.prod(kernel) * inputs // groups, 1)) ** 0.5
        arrays = [self.random(*shape, *kernel, low=-limit, high=limit), self.random(outputs)][: 1 + bias]
        return self(op, x, *(map(self.fed, arrays) if fed else arrays), **attributes)

    def same(self, x, inputs, outputs, size=3, **attributes):
        """The usual 2-D layer, which keeps the size of its input at a stride of 1."""
        return self.conv(x, inputs, outputs, (size, size), pads=[size // 2] * 4, **attributes)

    def silu(self, x):
        return self("Mul", x, self("Sigmoid", x))

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def random_window(self, op, rank):
        """Adds an `op` with a random geometry, on an input of its own."""

        def draw(low, high, count=rank):
            return self.rng.integers(low, high + 1, count).tolist()

        kernel, strides, dilations = draw(1, 6 - rank), draw(1, 3), self.pick([1] * rank, draw(1, 3))
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
        attributes = {"strides": strides, "dilations": dilations}
        padding = self.pick("pads", "pads", "pads", "VALID", "SAME_UPPER", "SAME_LOWER")
        if padding != "pads":
            attributes["auto_pad"] = padding
        elif "Pool" in op:  # no window is all padding
            attributes |= {"pads": [draw(0, k - 1, 1)[0] for k in kernel * 2], "ceil_mode": self.pick(0, 1)}
        else:
            attributes["pads"] = draw(0, 3, 2 * rank)
        sizes = [span + extra for span, extra in zip(spans, draw(1, (70, 12, 4)[rank - 1]), strict=True)]
        batch = self.pick(1, 2, 3)
        if "Pool" in op:
            attributes |= {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
            x = self.data(batch, self.pick(1, 3, 8, 19), *sizes)
            return self.keep(self(op, x, kernel_shape=kernel, **attributes))
        if op == "ConvTranspose":
            sizes = draw(7 if padding == "pads" else 1, (20, 9, 7)[rank - 1])
            attributes["output_padding"] = [draw(0, stride - 1, 1)[0] for stride in strides]
        wide = 4 if rank == 3 else 20
        groups, inputs, outputs = self.pick(
            (1, *draw(1, wide, 2)),
            (self.pick(2, 3), *draw(1, 6, 2)),
            (draw(2, wide, 1)[0], 1, self.pick(1, 1, 2)),
        )
        x = self.data(batch, groups * inputs, *sizes)
        options = {"bias": self.pick(True, False), "fed": self.pick(False, False, True), "group": groups}
        return self.keep(self.conv(x, groups * inputs, groups * outputs, kernel, op, **options, **attributes))


def geometries(seed, each=1, dtype=np.float32):
    """`each` random pools of each kind and rank, and twice as many convolutions."""
    net = Net(seed, dtype)
    for op in ("Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool") * each:
        for rank in 1, 2, 3:
            net.random_window(op, rank)
    return net


def blocks(dtype=np.float32):
    """What CNNs are made of, with all that may be fused before and after a window."""
    g = Net(1, dtype)
    x = g.data(2, 16, 9, 10)
    y = g("Relu", g.bn(g.same(x, 16, 24, bias=False), 24))
    g.keep(g("Relu", g("Add", g.bn(g.same(y, 24, 16), 16), x)))  # ResNet
    y = g.silu(g.bn(g.same(x, 16, 40, 1), 40))
    y = g("HardSwish", g.bn(g.same(y, 40, 40, group=40, strides=[2, 2]), 40))
    gate = g("Sigmoid", g.same(g("GlobalAveragePool", y), 40, 40, 1))
    g.keep(g.bn(g.same(g("Mul", y, gate), 40, 7, 1), 7))  # MobileNet, with squeeze and excitation
    g.keep(g.same(g("Relu", g.bn(x, 16)), 16, 5))  # DenseNet: the padding must stay zero
    g.keep(g.same(g.bn(x, 16), 16, 16, 5, group=16))
    g.keep(g("AveragePool", g("Relu", g.bn(x, 16)), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1))
    g.keep(g("Relu", g.bn(g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 16)))
    up = g.conv(g.bn(x, 16), 16, 6, (4, 4), "ConvTranspose", strides=[2, 2], pads=[1] * 4)
    g.keep(g("Add", g("Relu", g.bn(up, 6)), g.data(2, 6, 18, 20)))  # U-Net
    return g


def odd_operands():
    """Operands around a window that are transposed, broadcast along any axis, or known only at run time."""
    g = Net(2)
    for groups in 1, 6:
        x = g("Mul", g("Transpose", g.data(2, 7, 5, 6), perm=[0, 3, 1, 2]), g.random(7, 1))
        g.keep(g("Add", g("Mul", g.same(x, 6, 6, group=groups), g.data(2, 1, 1, 5)), g.random(1)))
    x = g("BatchNormalization", g.data(1, 6, 4, 5), *map(g.fed, g.statistics(6)))
    g.keep(g("BatchNormalization", g.same(x, 6, 9, fed=True), *map(g.fed, g.statistics(9))))
    return g
