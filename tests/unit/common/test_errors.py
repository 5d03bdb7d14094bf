import errno
import os

import pytest

from lifelane.common.errors import format_error


@pytest.mark.parametrize(("code", "mentions_disk"), [(errno.ENOSPC, True), (errno.ENOENT, False)])
def test_remedy_mentions_disk_space_only_if_disk_is_full(code, mentions_disk):
    message = format_error(OSError(code, os.strerror(code), "a.txt"))
    assert ("disk" in message) == mentions_disk
