// For `strata launch`: the changes to opencode's settings that depend on the user's own.

export const StrataLaunch = async () => ({
  async config({ agent = {}, default_agent, enabled_providers }) {
    delete process.env.npm_config_Fetch_Retries;
    enabled_providers?.push("strata");
    // A model of their own would beat that of the launch, and take the conversation elsewhere.
    for (const name of [default_agent, "build", "plan", "compaction", "title"]) {
      if (agent[name]?.model?.startsWith("strata/") === false) delete agent[name].model;
    }
  },
});
