"""Every op that can be measured, by name."""

from nlm.bench.ops import head, recurrent, training

OPS = {op.name: op for family in (head, recurrent, training) for op in family.OPS}
