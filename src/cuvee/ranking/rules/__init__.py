"""Business rules: filters, caps, boosts, pins, diversity and exposure for new items."""

lazy from cuvee.ranking.rules.compiler import RuleCompiler
lazy from cuvee.ranking.rules.config import BusinessRules, RulesSource, load_rules
lazy from cuvee.ranking.rules.selection import CompiledRules

__all__ = ["BusinessRules", "CompiledRules", "RuleCompiler", "RulesSource", "load_rules"]
