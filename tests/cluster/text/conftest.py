import functools

import pytest

from tests.support.chats import TEMPLATES, language_in


@pytest.fixture(scope="session")
def speaking(tmp_path_factory):
    @functools.cache
    def language(name, special=True):
        return language_in(tmp_path_factory.mktemp(name), TEMPLATES[name], special)

    return language
