"""The entry point that `import verl` loads in each process. With no policy it does nothing.

vLLM's and SGLang's plugins read the same variable, and inherit this process's environment.
"""

import os

from fxprecision.aliases import Function, Json

_VARIABLE = "FXPRECISION_POLICY"


def _with_the_policy(make: Function, *arguments: object, **named: object) -> Json:
    """Ray starts the workers of other nodes with these variables, and not with the driver's."""
    environment, given = make(*arguments, **named), os.environ[_VARIABLE]
    given = os.path.abspath(given) if os.path.exists(given) else given
    environment["env_vars"][_VARIABLE] = given
    return environment


def register() -> None:
    try:
        from fxprecision.engines.verl import hooks, log_probs, workers
        from fxprecision.patching import patch
        from fxprecision.policy.model import resolve
        from fxprecision.tracing.rounded import MIXED_PRECISION

        resolve(None)
        os.environ.setdefault(MIXED_PRECISION, "1")
        patch(*hooks.owner_of(hooks.ENVIRONMENT), _with_the_policy)
        patch(*hooks.owner_of(hooks.NEW_ENGINE), workers.new_engine)
        patch(*hooks.owner_of(hooks.SHARD), workers.shard)
        patch(*hooks.owner_of(hooks.ROLLOUT), log_probs.note_rollout)
        patch(*hooks.owner_of(hooks.OUTPUTS), log_probs.outputs)
    except Exception as error:  # verl would swallow it, and train without the policy
        raise SystemExit(f"fxprecision: error: {error}") from error


if os.environ.get(_VARIABLE):
    register()
