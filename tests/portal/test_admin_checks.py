import pytest

from apps.ui.sites import console, tenant_site


@pytest.mark.parametrize("site", [console, tenant_site], ids=["console", "tenant"])
def test_the_model_admins_pass_djangos_checks(site):
    """`manage.py check` may check the sites before their URLs are loaded, when nothing is registered."""
    assert site.get_urls()
    assert site.check(None) == []
