"""Time the tokenizer against `tokenizers`, in CPU seconds on one thread.

Usage: ./run build tokenizer_driver && ./run exec python bench/tokenizer.py TOKENIZER_JSON...

The text is the Python reference manual's topics, which ship with Python. Each figure is the best
of three fresh loads.
"""

import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

DRIVER = Path(__file__).resolve().parents[1] / "build/bin/tokenizer_driver"
PROSE = "\n".join(topics.values())
TEXTS = {
    "prose": PROSE,
    "one word": ("".join(filter(str.islower, PROSE)) * 9)[: 2**20],
    "spaces": " " * 2**20,
}


def time_both(path: str) -> tuple[list[float], list[float]]:
    """The seconds to load and then to encode each text: ours, and the reference's."""
    script = "time\n" + "".join(f"encode 0 x{t.encode().hex()}\ntime\n" for t in TEXTS.values())
    lines = subprocess.check_output([DRIVER, path], input=script, text=True).splitlines()
    start = time.process_time()
    reference = Tokenizer.from_file(path)
    theirs = [time.process_time() - start]
    for text, ours in zip(TEXTS.values(), lines[1::2], strict=True):
        start = time.process_time()
        # This call skips the offsets, which Treadle does not compute either.
        ids = reference.encode_batch_fast([text], add_special_tokens=False)[0].ids
        theirs.append(time.process_time() - start)
        if ids != [int(token) for token in ours.split()]:
            sys.exit(f"{path}: the ids differ")
    return [float(line) for line in lines[::2]], theirs


for path in sys.argv[1:]:
    runs = [time_both(path) for _ in range(3)]
    jobs = [f"{name}, {len(text.encode()) / 1e6:.2f} MB" for name, text in TEXTS.items()]
    print(f"{path}\n{'':24}{'Treadle':>10}{'tokenizers':>13}")
    for index, job in enumerate([f"load, {Path(path).stat().st_size / 1e6:.1f} MB", *jobs]):
        ours, theirs = (min(run[side][index] for run in runs) for side in (0, 1))
        print(f"{job:24}{ours * 1e3:7.1f} ms{theirs * 1e3:10.1f} ms{theirs / ours:7.1f}x")
