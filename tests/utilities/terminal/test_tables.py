import csv
import html

from markdown_it import MarkdownIt

from utilities.terminal.tables import Bold, Table

NAME = r"=1+<b>x</b> a|b *c* _d_ [e](f) $\input{g}$ [red]5% & #h :smile:"


def test_a_name_stays_text_in_every_format(capsys):
    table = Table(["Name", "Value"], [[NAME, Bold("1.5")]])
    table.print()
    assert capsys.readouterr().out.rstrip() == table.text()
    assert NAME in table.text()
    rendered = MarkdownIt().enable("table").render(table.markdown())
    assert f"<td>{html.escape(NAME)}</td>" in rendered and "<strong>1.5</strong>" in rendered
    assert f'{html.escape(NAME)}</td><td class="number"><strong>1.5</strong>' in table.html()
    assert r"\$\textbackslash{}input\{g\}\$ {[}red{]}5\% \& \#h" in table.latex("A caption")
    assert list(csv.reader(table.csv().splitlines()))[1] == [f"'{NAME}", "1.5"]


def test_no_format_passes_on_a_control_code():
    table = Table(["Name"], [["a\x1b[31m"]])
    for text in (table.text(), table.markdown(), table.html(), table.latex(""), table.csv()):
        assert "\x1b" not in text and "x1b" in text


def test_csv_keeps_negative_numbers_and_leaves_unknown_ones_empty():
    assert Table(["a", "b", "c"], [[-0.5, None, "-x"]]).csv() == "a,b,c\n-0.5,,'-x\n"


def test_markdown_is_printed_row_by_row(capsys):
    def rows():
        yield ["first", "1"]
        assert capsys.readouterr().out == "\n| Name | n |\n| --- | --: |\n| first | 1 |\n"
        yield ["second", "2"]

    Table(["Name", "n"], rows()).print_markdown()
    assert capsys.readouterr().out == "| second | 2 |\n"
