"""Self-consistency (Wang et al., 2022): sample several chains of thought, and vote on where they end.

python examples/majority_vote.py ["A question whose answer is a number"] [MODEL]
"""

import re
import sys
from collections import Counter
from decimal import Decimal

from llamaloop.errors import printable
from llamaloop.generate import Decoding, Generator

QUESTION = "Tom has 12 apples. He gives away 5 and then buys 8 more. How many apples does he have now?"


def final_number(text: str) -> Decimal | None:
    """The last number in the text, as a value, so that 1,200 and 1200.0 vote together."""
    numbers = re.findall(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def main(question: str = QUESTION, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    chat = [{"role": "user", "content": f"{question}\nThink step by step, and end with the answer."}]
    decoding = Decoding(temperature=0.7, num_return_sequences=7, with_greedy=True, max_new_tokens=256, seed=0)
    ((greedy, *samples),) = Generator.from_pretrained(model).generate([chat], decoding)

    # A chain that was cut short has not reached its answer.
    answers = [final_number(sample.text) for sample in samples if sample.finish_reason == "stop"]
    votes = Counter(answer for answer in answers if answer is not None).most_common()
    print(f"Greedy:\n{printable(greedy.text)}\n")
    print("Votes:", ", ".join(f"{answer} ({count})" for answer, count in votes) or "none")
    if votes:
        print("Majority:", votes[0][0])


if __name__ == "__main__":
    main(*sys.argv[1:])
