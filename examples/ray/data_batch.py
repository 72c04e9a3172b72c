"""Answers the "prompt" of each JSON line with Ray Data: one Treadle replica on each GPU."""

import argparse
from typing import Any

import ray
from treadle import LLM, SamplingParams


class Answer:
    def __init__(self, model: str, max_tokens: int) -> None:
        self.llm = LLM(model)
        self.params = SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        chats = [[{"role": "user", "content": prompt}] for prompt in batch["prompt"]]
        results = self.llm.chat(chats, self.params, use_tqdm=False)
        return batch | {"answer": [result.outputs[0].text for result in results]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input", help="a file of JSON lines, or a folder of them")
    parser.add_argument("output", help="a folder that does not exist yet")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--gpus", type=float, default=1, help="for each replica")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    ray.data.read_json(args.input, lines=True).map_batches(
        Answer,
        fn_constructor_args=(args.model, args.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=args.replicas),
        num_cpus=0,  # Replicas that held every processor would leave none to read the input.
        num_gpus=args.gpus,
        batch_size=1024,
    ).write_json(args.output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    main()
