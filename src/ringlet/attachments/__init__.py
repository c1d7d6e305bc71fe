"""What users attach to a model's layers: dropout, adapters, hooks and modules of their own.

On a parallel model each of them sees one shard, so it must treat each token alone, or be refused.
"""

from .attachments import Attachments, check_adapters
from .trial import why_not_tokenwise

__all__ = ["Attachments", "check_adapters", "why_not_tokenwise"]
