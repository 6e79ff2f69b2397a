/* Most of the guard's memory is its own code, which the kernel maps in large blocks. This keeps
   together what a proxy with static routes never runs, so that those blocks stay on disk.

   The patterns match mangled names. A digit follows a name that is part of a path, and not the name
   of the crate that merely happened to compile some shared generic. */
SECTIONS {
  /* The first match wins. Identical functions are merged, so these may run under any name. */
  .text.shared : {
    *(.text.*raw_vec* .text.*drop_in_place* .text.*Drop4drop* .text.*_5alloc11collections* .text.*clap_builder*)
  }
  .text.cluster : {
    *(.text.*6doctor[0-9]* .text.*7protect[0-9]* .text.*3k8s[0-9]* .text.*3cli4demo* .text.*3cli6status*)
    *(.text.*kube_*[a-z][0-9]* .text.*k8s_openapi[0-9]* .text.*hyper_rustls[0-9]* .text.*tower_http[0-9]*)
    *(.text.*jsonpath_rust[0-9]* .text.*4pest[0-9]* .text.*tungstenite[0-9]* .text.*rcgen[0-9]*)
    *(.text.*regex_automata[0-9]* .text.*regex_syntax[0-9]* .text.*aho_corasick[0-9]*)
    *(.text.*5hyper6client* .text.*2h26client* .text.*5serde7private* .text.*buffered_input*)
    *(.text.*annotate_snippets[0-9]* .text.*clap_complete[0-9]* .text.*gimli[0-9]* .text.*mldsa*)
  }
} INSERT BEFORE .text;
