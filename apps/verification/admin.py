from apps.ui.sites import tenant_site
from apps.verification.web.views import VerifyWorkflow

tenant_site.add_page("workflows/<workflow:name>/verify/", VerifyWorkflow.as_view(), name="verify")
