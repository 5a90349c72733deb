"""A multi-turn rollout that keeps one sandbox. verl releases a tool after each call, so it is an AgentLoop.

    python examples/verl_agent_loop.py

That plays a scripted model. In verl, name `SandboxLoop` as a `_target_` in the file of
actor_rollout_ref.rollout.agent.agent_loop_config_path, and give each row's extra_info a `check` command.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from uuid import uuid4

from sandboxd import AsyncClient, SandboxdError

MAX_TURNS = 8
TIMEOUT = 60
MAX_OUTPUT = 4096


async def rollout(reply_to: Callable[[str | None], Awaitable[str]], check: str) -> float:
    """Run the model's bash blocks until it gives none, then score `check`. A fault of the host raises."""
    try:
        async with AsyncClient() as client, client.create("python", labels={"role": "rollout"}) as box:
            observation = None
            for _ in range(MAX_TURNS):
                block = re.search(r"```bash\n(.*?)```", await reply_to(observation), re.DOTALL)
                if not block:
                    break
                # As bytes in a file, no text of the model's can make the request a bad one.
                await box.write("/tmp/turn.sh", block[1].encode(errors="surrogatepass"))
                result = await box.exec("bash /tmp/turn.sh 2>&1", timeout=TIMEOUT, max_output=MAX_OUTPUT)
                ending = "timed out" if result.timed_out else f"exit status {result.exit_code}"
                observation = f"{result.stdout.decode(errors='replace')}[{ending}]"
            return float((await box.exec(check, timeout=TIMEOUT)).ok)
    except SandboxdError as error:
        if error.origin != "sandbox":
            raise
        return 0.0  # the model's commands broke their own sandbox


if find_spec("verl"):
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

    class SandboxLoop(AgentLoopBase):
        async def run(self, sampling_params, **row):
            messages, mask, request_id = list(row["raw_prompt"]), [], uuid4().hex
            tokens = await self.ct_build_initial_tokens(messages)
            budget = self.rollout_config.response_length

            async def reply_to(observation):
                nonlocal tokens, mask
                if observation is not None:
                    messages.append({"role": "user", "content": observation})
                    merged, mask, _ = await self.ct_merge_context_msg(messages[:-1], messages, tokens, mask)
                    tokens = merged.token_ids
                if len(mask) >= budget:
                    return ""
                output = await self.server_manager.generate(
                    request_id=request_id, prompt_ids=tokens, sampling_params=sampling_params
                )
                merged, mask, _ = await self.ct_merge_assistant_token(tokens, output.token_ids, mask)
                tokens, text = (
                    merged.token_ids,
                    self.tokenizer.decode(output.token_ids, skip_special_tokens=True),
                )
                messages.append({"role": "assistant", "content": text})
                return text

            reward = await rollout(reply_to, row["extra_info"]["check"])
            split = len(tokens) - len(mask)
            return AgentLoopOutput(
                prompt_ids=tokens[:split],
                response_ids=tokens[split:][:budget],
                response_mask=mask[:budget],
                reward_score=reward,
                num_turns=len(messages),
                metrics={},
            )


if __name__ == "__main__":
    turns = iter(
        [
            "```bash\necho 'print(6 + 7)' > answer.py; python3 answer.py\n```",
            "```bash\nsed -i 's/+/*/' answer.py; python3 answer.py\n```",
            "Done.",
        ]
    )

    async def scripted_model(observation: str | None) -> str:
        if observation is not None:
            print(observation)
        return next(turns)

    print("reward", asyncio.run(rollout(scripted_model, "python3 answer.py | grep -qx 42")))
