"""Continue a prompt with a trained model, or show the likeliest next tokens."""

import argparse
import json
import sys
from pathlib import Path

import torch

from nlm.cli.arguments import add_common, count, open_checkpoint, printable, share, size
from nlm.training import generation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out of `nlm train`")
    parser.add_argument("--prompt", default="", help="(default: the start of a line)")
    parser.add_argument("--length", type=count, default=100, help="tokens to draw (default: 100)")
    parser.add_argument("--temperature", type=size, default=1.0, help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=count, help="draw among this many tokens")
    parser.add_argument("--top-p", type=share, help="draw among the fewest that hold this share")
    parser.add_argument("--seed", type=int, help="(default: a new one each time)")
    parser.add_argument("--next", type=count, metavar="K", help="list the K likeliest next tokens")
    add_common(parser)


def run(options: argparse.Namespace) -> int:
    checkpoint, model = open_checkpoint(options.folder, options.device)
    vocabulary, lines = checkpoint.vocabulary, options.prompt.replace("\r\n", "\n").split("\n")
    ids, unknown = vocabulary.encode(
        (line, n < len(lines)) for n, line in enumerate(lines, start=1)
    )
    prompt, report = ids.tolist(), {"prompt": options.prompt, "unknown": unknown}
    if unknown:
        print(f"{unknown} of the prompt's tokens are not in the vocabulary", file=sys.stderr)
    if options.next:
        top = generation.likeliest(model, prompt, options.next)
        listed = [{"token": vocabulary.tokens[id], "probability": p} for id, p in top]
        shown = (f"{p:7.2%}  {printable(vocabulary.tokens[id])}" for id, p in top)
        print(json.dumps(report | {"next": listed}) if options.json else "\n".join(shown))
        return 0

    torch.seed() if options.seed is None else torch.manual_seed(options.seed % 2**64)
    top_k = options.top_k and min(options.top_k, len(vocabulary.tokens))
    # Beyond these, float32 fails, and the draw is as good as greedy or uniform.
    temperature = options.temperature and min(max(options.temperature, 1e-20), 1e20)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": options.top_p}
    drawn = generation.sample(model, prompt, options.length, **filters)
    pieces = generation.streamed(vocabulary, prompt, drawn)
    if options.json:
        print(json.dumps(report | {"text": "".join(pieces)}))
        return 0
    print(printable(options.prompt.rstrip(" " * (vocabulary.unit == "words"))), end="")
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()
    return 0
