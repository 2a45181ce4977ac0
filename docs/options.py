"""Write options.md from the tables in `pyro_gpode/settings.py`."""

from dataclasses import fields
from pathlib import Path

from pyro_gpode.settings import Reading, Settings, flag

INTRODUCTION = """# Options

In Python each is a keyword, so `--latent-dim 4` is `latent_dim=4`. Where no default is shown, the
data decides, and `result.plan.reasons` says how. `docs/options.py` writes this page from the code.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for function, table in (("fit", Settings), ("read", Reading)):
        for group in dict.fromkeys(option.metadata["group"] for option in fields(table)):
            lines += [f"## `{function}`: {group}\n", "| option | values | default | meaning |"]
            lines.append("|---|---|---|---|")
            for option in fields(table):
                about = option.metadata
                if about["group"] == group:
                    name = flag(option.name) if about["kind"] else f"{option.name}="
                    values = ", ".join(f"`{choice}`" for choice in about["choices"])
                    default = (
                        "" if option.default is None or about["kind"] is bool else option.default
                    )
                    lines.append(f"| `{name}` | {values} | {default} | {about['help']} |")
            lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
