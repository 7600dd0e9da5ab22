"""Other people's programs, which judge what envbuild writes."""

import asyncio
import subprocess


def install_tools(folder, *specs, prefix=None):
    """From conda-forge. Returns their folder."""
    import rattler

    from envbuild.net import conda

    async def install():
        records = await rattler.solve([conda.channel_url()], specs, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, folder, show_progress=False, alternative_target_prefix=prefix)

    asyncio.run(install())
    return folder / "bin"


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
