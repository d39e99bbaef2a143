"""What a policy's rules for the body come to, in one module."""

from fxprecision.policy.model import BODY, Policy, body_rules, rule_for


def kernel_at(policy: Policy, path: str, kernel: str = "auto") -> str | None:
    """Return the kernels for the module at `path`: `kernel`, "torch" for float64, or None."""
    rule = rule_for(policy, BODY, path)
    if rule not in body_rules(policy):
        return None
    return "torch" if rule.compute_dtype == "float64" else kernel  # type: ignore[union-attr]
