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


# This one writes reasoning and calls as Qwen3's does, and drops reasoning before a user's message.
TOOL_TEMPLATE = (
    "{% if tools %}<|turn|>tools: {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}: "
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
