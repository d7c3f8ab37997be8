from apps.agents.web import views
from apps.ui.sites import console

console.add_page("agents/<slug:name>/tokens/", views.Tokens.as_view(), name="agent_tokens")
console.add_page(
    "agents/<slug:name>/tokens/<int:pk>/revoke/", views.Revoke.as_view(), name="revoke_agent_token"
)
