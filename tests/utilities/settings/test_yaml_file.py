import pytest

from utilities.errors import InputError
from utilities.settings.reading import read_yaml


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# größer\nseed: 1\x1b\n".encode(), r"line 2: .* control character U\+001B"),
        ("seed: 1\n\n# \x85\x92\n".encode(), r"line 3: .* control character U\+0092"),
        (b"seed: 1\n\0", r"line 2: .* control character U\+0000"),
        ("# größer\nseed: 1\n".encode("cp1252"), "Save it as UTF-8"),
        ("seed: 1\n".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_control_character_is_told_from_another_encoding(tmp_path, content, cause):
    (tmp_path / "config.yaml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_yaml(tmp_path / "config.yaml")
