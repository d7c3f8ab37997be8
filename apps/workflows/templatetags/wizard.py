from django import template

from apps.permissions.actions import Action
from apps.permissions.models import Member

register = template.Library()


@register.filter
def may_edit(member: Member) -> bool:
    return member.may(Action.EDIT)
