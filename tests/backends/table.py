"""Print the table of docs/backends.md: python -m tests.backends.table"""

from ringlet.backends.registry import BUILT_IN

COLUMNS = {
    "backward": "Backward",
    "causal": "`causal`",
    "window": "`window`",
    "packed": "Packed",
    "key_mask": "`key_mask`",
    "mask": "`mask`",
    "block_mask": "Block mask",
    "softcap": "`softcap`",
    "dropout": "Dropout",
}


def table():
    rows = [["Name", *COLUMNS.values(), "Has run on"], ["---"] * (len(COLUMNS) + 2)]
    for name, backend in BUILT_IN.items():
        marks = ["yes" if feature in backend.features else "-" for feature in COLUMNS]
        rows.append([f"`{name}`", *marks, backend.tested_on or "**stand-ins only**"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
