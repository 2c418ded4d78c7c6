// The opencode plugin of `compaction-proxy run`.

import { reroute } from "./reroute.js";

export const CompactionProxy = async () => {
  reroute();
  return {};
};
