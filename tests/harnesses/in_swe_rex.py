"""A deployment, a shell session and a file. It prints what came back."""

import asyncio
import json
import sys

from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest, ReadFileRequest


async def main(image, port):
    deployment = DockerDeployment(image=image, port=int(port))
    await deployment.start()
    try:
        runtime = deployment.runtime
        checked = await runtime.execute(Command(command=["python3", "check.py"]))
        await runtime.create_session(CreateBashSessionRequest(startup_timeout=60))
        await runtime.run_in_session(BashAction(command="export KEPT=yes"))
        kept = await runtime.run_in_session(BashAction(command="echo $KEPT $PWD"))
        source = await runtime.read_file(ReadFileRequest(path="/testbed/sums.py"))
    finally:
        await deployment.stop()
    print(json.dumps({"code": checked.exit_code, "said": kept.output.strip(), "read": source.content}))


asyncio.run(main(*sys.argv[1:]))
