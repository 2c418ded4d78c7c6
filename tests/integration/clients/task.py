"""What every client script is asked to do. Each prints the last message of each turn."""

MODEL = "gpt-5.5"
INSTRUCTIONS = "You read long books."
FACT = "The vault opens with ZK-4471-quartz."
TURNS = ["Read the next pages.", "Read the next pages, to the end."]


def read_page(number: int) -> str:
    """Return the text of one page."""
    return f"page {number} " * 200 + (FACT if number == 1 else "")
