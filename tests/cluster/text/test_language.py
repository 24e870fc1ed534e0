from dataclasses import replace

import pytest

from cluster.control.describer import ModelDescriber
from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
from engines.errors import ModelError
from tests.support.models import TEMPLATE
from tests.support.records import describe
from topology.state import LoadOptions


async def test_a_language_is_opened_once_for_each_template_until_it_is_forgotten(tiny, tmp_path):
    repository = ModelRepository(tmp_path)
    languages = LanguageCache(repository)
    model = describe(repository, str(tiny))
    language = await languages.load(model)
    assert languages.open(model) is language
    other = await languages.load(replace(model, ask=LoadOptions(template="{{ messages }}")))
    assert other.template.source == "{{ messages }}" != language.template.source
    languages.forget(model.name, keep=[model.revision])
    assert await languages.load(model) is language
    languages.forget(model.name)
    assert await languages.load(model) is not language


@pytest.mark.parametrize("template", ["{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "chatml"])
def test_an_unusable_template_gives_way_if_it_was_stored_and_is_refused_as_a_flag(
    tiny, tmp_path, caplog, template
):
    repository = ModelRepository(tmp_path)
    languages = LanguageCache(repository)
    model = describe(repository, str(tiny))
    assert languages.open(replace(model, ask=LoadOptions(template=template))).template.source == TEMPLATE
    assert "gives way to the model's own" in caplog.text
    with pytest.raises(ModelError, match="--chat-template can't be used"):
        ModelDescriber(repository, languages).with_template(model, template)
