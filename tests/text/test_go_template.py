import pytest

from leadout import LeadoutError
from leadout.text.go_template import to_jinja
from leadout.text.template_sandbox import TemplateSandbox

ROLES = {"s": "system", "u": "user", "a": "assistant"}
PROPERTIES = {"to": {"type": ["string", "null"]}, "at": {"type": "integer", "description": "Hour"}}
TOOL = {"type": "function", "function": {"name": "go", "parameters": {"properties": PROPERTIES}}}


@pytest.fixture(scope="module")
def render():
    sandbox = TemplateSandbox()

    def run(source, turns="u", **variables):
        if isinstance(turns, str):
            turns = [{"role": ROLES[r], "content": f"{r}{n}"} for n, r in enumerate(turns)]
        given = {"messages": turns, **variables}
        return sandbox.render(to_jinja(source), given, [*variables], {}).text

    return run


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a \n{{- /* }} */ -}}\n b {% c %} {#", "ab {% c %} {#"),
        ('{{ "}}\\n" }}{{ `\\n` }}{{ -3 }}{{ true }}', "}}\n\\n-3true"),
        ("{{ $n := 1 }}{{ if true }}{{ $n := 2 }}{{ $n }}{{ end }}{{ $n }}", "21"),
        ("{{ $n := 0 }}{{ range $i, $m := .Messages }}{{ $n = $i }}{{ end }}{{ $n }}", "3"),
        ('{{ if eq 1 2 3 }}a{{ else if ne "x" "x" }}b{{ else }}c{{ end }}', "c"),
        ("{{ with .Suffix }}a{{ else with .System }}{{ . }}{{ end }}", "s0"),
        ("{{ range .Suffix }}a{{ else }}{{ .System }}{{ end }}", "s0"),
        ("{{ (index .Messages 2).Role }}{{ .Messages | len }}", "assistant4"),
        (
            "{{ range $m := slice .Messages 1 3 }}{{ $m.Content }}{{ $.System }}{{ end }}",
            "u1s0a2s0",
        ),
        (
            '{{ range .Messages }}{{ if eq .Role "system" }}{{ continue }}{{ end }}{{ .Content }}'
            '{{ if eq .Role "assistant" }}{{ break }}{{ end }}{{ end }}',
            "u1a2",
        ),
        ('{{ or "" (and 1 "b") }}{{ not 1 }}{{ le 1 1 }}', "bfalsetrue"),
        ('{{ print "a" .System }}{{ printf "%s-%v" "b" 1 }}{{ json .System }}', 'as0b-1"s0"'),
    ],
)
def test_gos_language_keeps_its_meaning(render, source, expected):
    assert render("{{ if .Messages }}" + source + "{{ end }}", "suau") == expected


def test_consecutive_messages_of_one_role_are_joined(render):
    source = "{{ .System }}|{{ range .Messages }}[{{ .Content }}]{{ end }}"
    assert render(source, "suus") == "s0\n\ns3|[s0][u1\n\nu2][s3]"


def test_an_older_template_runs_once_for_each_exchange(render):
    source = "{{ if .System }}<{{ .System }}>{{ end }}Q {{ .Prompt }} A {{ .Response }}.\n"
    assert render(source, "suau") == "<s0>Q u1 A a2.\nQ u3 A "
    assert render("[{{ .Prompt }}]", "uau") == "[u0]a1[u2]"


def test_tools_calls_and_results(render):
    source = (
        "{{ range .Tools }}{{ range $name, $p := .Function.Parameters.Properties }}{{ $name }}:"
        "{{ index $p.Type 0 }}/{{ len $p.Type }}/{{ $p | toTypeScriptType }}/{{ .Description }};"
        "{{ end }}{{ end }}{{ range .Messages }}{{ .Thinking }}{{ .ToolName }}{{ .Content }}"
        "{{ range .ToolCalls }}{{ .Function.Name }}{{ .Function.Arguments }}{{ end }}{{ end }}"
    )
    call = {"id": "7", "function": {"name": "go", "arguments": {"at": 1}}}
    turns = [
        {"role": "assistant", "tool_calls": [call], "reasoning_content": "hm "},
        {"role": "tool", "tool_call_id": "7", "content": "=ok"},
    ]
    assert render(source, turns, tools=[TOOL]) == (
        'at:integer/1/number/Hour;to:string/2/string | null/;hm go{"at":1}go=ok'
    )


def test_thinking_is_on_unless_it_is_switched_off(render):
    source = "{{ .Think }} {{ .ThinkLevel }}"
    assert render(source) == "true medium"
    assert render(source, reasoning_effort="low") == "true low"
    assert render(source, enable_thinking=False) == "false "


def test_a_template_that_ignores_tools_is_known_to(render):
    with pytest.raises(LeadoutError, match="never reads 'tools'"):
        render("{{ .Prompt }}", tools=[TOOL])


@pytest.mark.parametrize(
    "source",
    [
        "{{ .Prompt",
        "{{ if .Prompt }}",
        "{{ end }}",
        "{{ if }}{{ end }}",
        "{{ $x }}",
        "{{ (1 }}",
        "{{ .Prompt ) }}",
        '{{ template "a" }}',
        "{{ " + "(" * 5000 + " }}",
        "{{ " * 100_000,
    ],
    ids=lambda source: source[:20],
)
def test_a_broken_template_is_refused(source):
    with pytest.raises(LeadoutError):
        to_jinja(source)
