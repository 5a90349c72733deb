"""Drives verifiers' E2B runtime, and prints what it gets."""

import asyncio
import sys

import httpx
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
        await runtime.run(["httpd", "-p", "127.0.0.1:8000"], {})
        async with httpx.AsyncClient(timeout=120) as web:
            reply = await web.get(f"{await runtime.expose(8000)}/data/bytes")
        print(reply.status_code, reply.content)
    finally:
        await runtime.stop()


asyncio.run(main(sys.argv[1]))
