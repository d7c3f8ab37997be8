"""Members, invitations, tokens and the audit trail in the API."""

from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework import mixins, serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from apps.core.errors import Invalid
from apps.permissions.api.authentication import add_warnings, get_admin, get_member
from apps.permissions.audit_details import summarise
from apps.permissions.invitations import invite, withdraw_invitation
from apps.permissions.last_admin import report_lost_admins
from apps.permissions.members import remove_member, set_member
from apps.permissions.models import AuditEvent, Invitation, Member, Token
from apps.permissions.tokens import create_token, revoke_token
from apps.permissions.web.filters import AuditFilterSet
from apps.ui.api.base import InputSerializer, read


class MemberSerializer(serializers.ModelSerializer[Member]):
    username = serializers.CharField(source="user.username")
    email = serializers.CharField(source="user.email", allow_blank=True)
    role = serializers.CharField(source="role.name")

    class Meta:
        model = Member
        fields = ["id", "username", "email", "role", "created_at"]


class ChooseRoleSerializer(InputSerializer):
    role = serializers.CharField(max_length=50)


class AddMemberSerializer(ChooseRoleSerializer):
    username = serializers.CharField(max_length=150)


class InviteSerializer(ChooseRoleSerializer):
    email = serializers.EmailField(max_length=254)


class InvitationSerializer(serializers.ModelSerializer[Invitation]):
    role = serializers.CharField(source="role.name")

    class Meta:
        model = Invitation
        fields = ["id", "email", "role", "expires_at"]


class SentInvitationSerializer(serializers.Serializer[Any]):
    invitation = InvitationSerializer()
    link = serializers.CharField(help_text="Shown only this once.")
    was_mailed = serializers.BooleanField()
    mail_error = serializers.CharField(allow_blank=True, help_text="Why it was not mailed.")


class TokenSerializer(serializers.ModelSerializer[Token]):
    owner = serializers.CharField(source="user.username")

    class Meta:
        model = Token
        fields = ["id", "name", "owner", "prefix", "read_only", "created_at", "expires_at", "used_at"]


class AddTokenSerializer(InputSerializer):
    name = serializers.CharField(max_length=100)
    read_only = serializers.BooleanField(required=False)  # type: ignore[assignment]
    expires_at = serializers.DateTimeField(required=False, help_text="At most, and by default, the caller's.")


class NewTokenSerializer(serializers.Serializer[Any]):
    token = TokenSerializer()
    text = serializers.CharField(help_text="Shown only this once.")


class AuditEventSerializer(serializers.ModelSerializer[AuditEvent]):
    summary = serializers.SerializerMethodField(help_text="The details, in the words of the page.")

    class Meta:
        model = AuditEvent
        fields = ["id", "at", "actor", "channel", "action", "subject", "details", "summary"]
        extra_kwargs = {"details": {"help_text": "The new values, and under `before` the old ones."}}

    def get_summary(self, event: AuditEvent) -> str:
        return summarise(event.details)


class TenantList(mixins.ListModelMixin, viewsets.GenericViewSet[Any]):
    lookup_value_regex = "[0-9]{1,18}"
    is_for_admins = True

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if self.is_for_admins:
            get_admin(request)

    def get_queryset(self) -> QuerySet[Any]:
        rows: Any = super().get_queryset()
        return rows.restrict(get_member(self.request)).order_by("-id")  # type: ignore[no-any-return]


@extend_schema_view(list=extend_schema(summary="List members"))
class MemberViewSet(TenantList):
    """The tenant's members. People join by invitation."""

    queryset = Member.objects.select_related("user", "role")
    serializer_class = MemberSerializer

    @extend_schema(
        summary="Add an existing user, as a site admin",
        request=AddMemberSerializer,
        responses={201: MemberSerializer},
    )
    def create(self, request: Request) -> Response:
        member = get_member(request)
        member.require_site_admin()
        body = read(AddMemberSerializer, request.data)
        if (user := User.objects.filter(username=body["username"]).first()) is None:
            raise Invalid(f"There is no user {body['username']}. Invite them instead.")
        return self._set_role(user, body["role"], status=201)

    @extend_schema(summary="Change a member's role", request=ChooseRoleSerializer, responses=MemberSerializer)
    def update(self, request: Request, pk: str) -> Response:
        user, body = self.get_object().user, read(ChooseRoleSerializer, request.data)
        return self._set_role(user, body["role"], status=200)

    @extend_schema(summary="Remove a member", responses={204: None})
    def destroy(self, request: Request, pk: str) -> Response:
        member = get_member(request)
        with report_lost_admins([member.tenant]) as warnings:
            remove_member(member=member, user=self.get_object().user)
        return add_warnings(Response(status=204), warnings)

    def _set_role(self, user: User, role: str, *, status: int) -> Response:
        member = get_member(self.request)
        with report_lost_admins([member.tenant]) as warnings:
            changed = set_member(member=member, user=user, role=role)
        return add_warnings(Response(MemberSerializer(changed).data, status), warnings)


@extend_schema_view(list=extend_schema(summary="List invitations"))
class InvitationViewSet(TenantList):
    """Invitations that can still be accepted."""

    queryset = Invitation.objects.select_related("role")
    serializer_class = InvitationSerializer

    def get_queryset(self) -> QuerySet[Any]:
        rows: Any = super().get_queryset()
        return rows.pending() if self.action == "list" else rows  # type: ignore[no-any-return]

    @extend_schema(
        summary="Invite someone", request=InviteSerializer, responses={201: SentInvitationSerializer}
    )
    def create(self, request: Request) -> Response:
        sent = invite(member=get_member(request), **read(InviteSerializer, request.data))
        link = request.build_absolute_uri(sent.link)
        return Response({**SentInvitationSerializer(sent).data, "link": link}, status=201)

    @extend_schema(summary="Withdraw an invitation", responses={204: None})
    def destroy(self, request: Request, pk: str) -> Response:
        withdraw_invitation(member=get_member(request), invitation=self.get_object())
        return Response(status=204)


@extend_schema_view(list=extend_schema(summary="List tokens"))
class TokenViewSet(TenantList):
    """Your tokens or, for an admin, everyone's."""

    queryset = Token.objects.select_related("user")
    serializer_class = TokenSerializer
    is_for_admins = False

    @extend_schema(summary="Make a token", request=AddTokenSerializer, responses={201: NewTokenSerializer})
    def create(self, request: Request) -> Response:
        token, text = create_token(member=get_member(request), **read(AddTokenSerializer, request.data))
        return Response(NewTokenSerializer({"token": token, "text": text}).data, status=201)

    @extend_schema(summary="Revoke a token", responses={204: None})
    def destroy(self, request: Request, pk: str) -> Response:
        revoke_token(member=get_member(request), token=self.get_object())
        return Response(status=204)


@extend_schema_view(list=extend_schema(summary="Read the audit trail"))
class AuditViewSet(TenantList):
    """Who did what, newest first."""

    queryset = AuditEvent.objects.all()
    serializer_class = AuditEventSerializer
    filterset_class = AuditFilterSet
