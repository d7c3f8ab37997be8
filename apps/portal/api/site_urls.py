"""The site API's addresses, under /api/v1/site/. Every view here is a `SiteView`."""

from rest_framework.routers import SimpleRouter

from apps.signin.api.site import SiteTokenViewSet

router = SimpleRouter()
router.register("tokens", SiteTokenViewSet, basename="api-site-token")

urlpatterns = [
    *router.urls,
]
