//! The settings file, with its sizes, durations, ranges and names.

#![no_main]

use edgegate::internals::Config;

/// One key for each kind of value, because the fuzzer does not guess a key.
const KEYS: [&str; 16] = [
    "",
    "sharedAddressPorts: ",
    "limits:\n streamBuffer: ",
    "limits:\n drain: ",
    "limits:\n connections: ",
    "issuer:\n lifetime: ",
    "issuer:\n kind: ",
    "certificates:\n fleet: ",
    "certificates:\n addressRanges: ",
    "edge:\n port: ",
    "edge:\n portByNode: ",
    "reach:\n nodePorts: ",
    "listen:\n kubelet: ",
    "listen:\n admin: ",
    "nodes:\n- name: ",
    "nodes:\n- name: a\n  addresses: ",
];

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let yaml = format!("{}{}", KEYS[usize::from(input.0) % KEYS.len()], input.1);
    if let Ok(config) = Config::parse(yaml.as_bytes()) {
        assert!(config.limits.stream_buffer.bytes() >= 8192 && !config.issuer.lifetime().is_zero());
        assert!(config.shared_address_ports().is_none_or(|ports| !ports.is_empty() && !ports.contains(&0)));
    }
});
