"""`dbshell`, which opens what the current tenant's queries would."""

import os
import re
from typing import Any

from django.db.backends.postgresql import client

from forebay._sql import POSTGRESQL
from forebay._tenancy.context import current_tenant
from forebay._tenancy.targets import Template
from forebay.django._config import get_pool, target_of, tenant_aliases
from forebay.django._connection import NoTenantSelected


class DatabaseClient(client.DatabaseClient):
    def settings_to_cmd_args_env(self, settings_dict: Any, parameters: Any) -> Any:  # type: ignore[override]
        alias, name = self.connection.alias, current_tenant()
        if alias not in tenant_aliases():
            route = Template(target_of(self.connection)).route("")
        elif name is None:
            raise NoTenantSelected("no tenant is selected: use `manage.py as_tenant NAME dbshell`")
        else:
            pool = get_pool(alias)
            route = pool._config.source.fill(pool._name(name))
        endpoint, binding = route.endpoint, route.binding
        filled = {**settings_dict, "NAME": endpoint.database, "USER": endpoint.login.user}
        arguments, environment = super().settings_to_cmd_args_env(filled, parameters)
        environment = environment or {}
        if endpoint.database:  # as an argument, psql might take it for an option or a connection string
            environment["PGDATABASE"] = arguments.pop()
        schemas = ",".join(map(POSTGRESQL.identifier, binding.schemas))
        state = [
            *binding.settings,
            *((k, v) for k, v in (("role", binding.role), ("search_path", schemas)) if v),
        ]
        options = ["-c " + re.sub(r"([\s\\])", r"\\\1", f"{key}={value}") for key, value in state]
        environment["PGOPTIONS"] = " ".join([os.environ.get("PGOPTIONS", ""), *options]).strip()
        return arguments, environment
