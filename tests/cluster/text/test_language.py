from dataclasses import replace

from cluster.models.repository import ModelRepository
from cluster.text.language_cache import LanguageCache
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
