"""Every op that can be measured, by name."""

from nlm.bench.ops import converted, head, mixing, recurrent, training

OPS = {
    op.name: op for family in (head, recurrent, mixing, training, converted) for op in family.OPS
}
