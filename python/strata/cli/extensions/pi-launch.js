// Gives pi the provider and the reserves of `strata launch`, for this run only.

import { SettingsManager } from "@earendil-works/pi-coding-agent";

const { provider, settings } = JSON.parse(process.env.STRATA_PI);
const FREE = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };

// No flag, variable or call of an extension sets these, and pi's own are made for large contexts.
const { getCompactionSettings, getRetrySettings } = SettingsManager.prototype;
Object.assign(SettingsManager.prototype, {
  getCompactionSettings(model) {
    const key = `${model?.provider}/${model?.id}`;
    const result = getCompactionSettings.call(this, model);
    for (const [name, tokens] of Object.entries(settings.compaction.modelOverrides[key] ?? {})) {
      result[name] = Math.min(result[name], tokens);
    }
    return { ...result, ...this.getSettings().compaction?.modelOverrides?.[key] };
  },
  getRetrySettings() {
    const maxRetries = this.getSettings().retry?.maxRetries ?? settings.retry.maxRetries;
    return { ...getRetrySettings.call(this), maxRetries };
  },
});

export default function (pi) {
  const models = provider.models.map((model) => ({ name: model.id, cost: FREE, ...model }));
  pi.registerProvider("strata", { ...provider, models });
}
