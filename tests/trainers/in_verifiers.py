"""Drives verifiers' E2B runtime, and prints what it gets."""

import asyncio
import sys

from verifiers.v1.runtimes.e2b import E2BConfig, E2BRuntime


async def main(image):
    runtime = E2BRuntime(E2BConfig(image=image, cpu=1, memory=0.25))
    await runtime.start()
    try:
        await runtime.write("data/bytes", b"\xff\0")
        print(await runtime.read("data/bytes"))
        result = await runtime.run(["sh", "-c", "echo $PWD $VALUE; exit 3"], {"VALUE": "set"})
        print(result.exit_code, result.stdout.strip())
        print((await runtime.run_program(["echo", "program"], {})).stdout.strip())
        process = await runtime.open_process(["cat"], {})
        await process.write(b"\xfe\n")
        print(await anext(process.stdout))
        await process.terminate()
        print(await process.wait())
    finally:
        await runtime.stop()


asyncio.run(main(sys.argv[1]))
