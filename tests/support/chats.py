"""A chat template that shows all that it is given, with chats and a tool to give it."""

TEMPLATE = (
    "{% if tools is defined and tools is not none %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
ASKED = [{"role": "user", "content": "2+2?"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "It is"}]


def add(a: int) -> int:
    """Add two.

    Args:
        a: a number.
    """
    return a + 2
