"""For each form of tool call: a checkpoint with a template for it, and replies in that form."""

import json
import shutil
from dataclasses import dataclass

from requirements import get_data_path
from tokenizers import Tokenizer, decoders, models

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks out", "parameters": CITY}
ANSWER = "It is sunny ☀️."


@dataclass
class Format:
    template: str  # The name of a real one, or Jinja source.
    special: str  # The first ends a reply.
    markers: str
    calling: str
    answering: str
    cities: list[str]
    reasons: bool = True

    def write(self, folder):
        """Writes the text side of a checkpoint, in which token N < 256 is byte N."""
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.decoder = decoders.ByteFallback()
        tokenizer.add_special_tokens(self.special.split())
        tokenizer.add_tokens(self.markers.split())
        tokenizer.save(str(folder / "tokenizer.json"))
        if "{%" in self.template:  # Where a multimodal checkpoint keeps it.
            (folder / "chat_template.json").write_text(json.dumps({"chat_template": self.template}))
        else:
            source = get_data_path(f"chat-templates/{self.template}.jinja")
            shutil.copy(source, folder / "chat_template.jinja")
        config = {"eos_token": self.special.split()[0], "bos_token": ""}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return tokenizer


def _qwen_call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def _calls(form, separator):
    return separator.join(form % city for city in ["Zürich", "Bern"])


def _mistral_template(calls):
    """Like Mistral's own, it takes only ids of nine characters, and they must pair up."""
    return (
        "{% set seen = namespace(ids=[]) %}{{ tools | tojson }}{% for m in messages %}"
        "{% if m.role == 'assistant' %}"
        "{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}{% set seen.ids = m.tool_calls | map(attribute='id') | list %}"
        "{% for id in seen.ids if id | length != 9 %}{{ raise_exception('bad id') }}{% endfor %}"
        + calls
        + "{% endif %}</s>"
        "{% elif m.role == 'tool' and m.tool_call_id not in seen.ids %}"
        "{{ raise_exception('unknown id') }}"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )


def _mistral_calls(form, separator):
    return _calls(form % '{"city": "%s"}', separator)


FORMATS = {
    "mistral-list": Format(
        _mistral_template(
            "[TOOL_CALLS][{% for c in m.tool_calls %}"
            "{{ c.function | tojson }}"
            "{{ ']' if loop.last else ', ' }}{% endfor %}"
        ),
        "</s> [INST] [/INST] [TOOL_CALLS]",
        "",
        "[TOOL_CALLS][" + _mistral_calls('{"name": "weather", "arguments": %s}', ", ") + "]</s>",
        f"{ANSWER}</s>",
        ["Zürich", "Bern"],
        reasons=False,
    ),
    "mistral-names": Format(
        _mistral_template(
            "{% for c in m.tool_calls %}"
            "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        ),
        "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "",
        "[THINK]Look it up.[/THINK]" + _mistral_calls("[TOOL_CALLS]weather[ARGS]%s", "") + "</s>",
        f"[THINK]Say so.[/THINK]{ANSWER}</s>",
        ["Zürich", "Bern"],
    ),
    "qwen": Format(
        "qwen3",
        "<|im_end|> <|im_start|>",
        "<think> </think> <tool_call> </tool_call>",
        f"<think>\nLook it up.\n</think>\n\n{_qwen_call('Zürich')}\n{_qwen_call('Bern')}<|im_end|>",
        f"<think>\nSay so.\n</think>\n\n{ANSWER}<|im_end|>",
        ["Zürich", "Bern"],
    ),
    "qwen-xml": Format(
        "qwen3_5_think",
        "<|im_end|> <|im_start|>",
        "<think> </think> <tool_call> </tool_call>",
        "Look it up.\n</think>\n\n"
        + _calls(
            "<tool_call>\n<function=weather>\n<parameter=city>\n%s\n</parameter>\n"
            "</function>\n</tool_call>",
            "\n",
        )
        + "<|im_end|>",
        f"Say so.\n</think>\n\n{ANSWER}<|im_end|>",
        ["Zürich", "Bern"],
    ),
    "gemma": Format(
        "gemma4",
        '<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|think|> '
        "<|tool> <tool|> <|tool_response> <tool_response|>",
        "",
        "<|channel>thought\nLook it up.\n<channel|>"
        + _calls('<|tool_call>call:weather{city:<|"|>%s<|"|>}<tool_call|>', "")
        + "<|tool_response>",
        f"<|channel>thought\nSay so.\n<channel|>{ANSWER}<turn|>",
        ["Zürich", "Bern"],
    ),
    "harmony": Format(
        "gptoss",
        "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
        "",
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city": "Zürich"}<|call|>',
        "<|channel|>analysis<|message|>Say so.<|end|><|start|>assistant<|channel|>final<|message|>"
        f"{ANSWER}<|return|>",
        ["Zürich"],
    ),
    "llama": Format(
        "llama3_1",
        "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        "",
        '<|python_tag|>{"name": "weather", "parameters": {"city": "Zürich"}}<|eom_id|>',
        f"{ANSWER}<|eot_id|>",
        ["Zürich"],
        reasons=False,
    ),
}
