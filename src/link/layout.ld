/* Most of the guard's memory is its own code, which the kernel maps in large blocks. This keeps
   together what a proxy with static routes never runs, so that those blocks stay on disk. */
SECTIONS {
  .text.cluster : {
    *(.text.*kube* .text.*k8s* .text.*doctor* .text.*protect* .text.*jsonpath* .text.*pest* .text.*tungstenite*)
    *(.text.*hyper_rustls* .text.*tower_http* .text.*regex* .text.*aho_corasick* .text.*annotate_snippets*)
    *(.text.*clap_complete* .text.*rcgen*)
  }
} INSERT BEFORE .text;
