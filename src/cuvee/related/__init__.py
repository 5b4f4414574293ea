"""Related items: bought together, liked by the same users, and alike in content."""

from cuvee.related.index import RelatedItems, Relation

__all__ = ["RelatedItems", "Relation"]
