//! The settings file, with its sizes, durations, ranges and names.

#![no_main]

use edgegate::internals::Config;

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let keys = [
        "",
        "sharedAddressPorts: ",
        "limits:\n streamBuffer: ",
        "limits:\n drain: ",
        "issuer:\n lifetime: ",
        "nodes:\n- name: ",
    ];
    let yaml = format!("{}{}", keys[usize::from(input.0) % keys.len()], input.1);
    if let Ok(config) = Config::parse(yaml.as_bytes()) {
        assert!(config.limits.stream_buffer.bytes() >= 8192 && !config.issuer.lifetime().is_zero());
        assert!(config.shared_address_ports.is_none_or(|ports| !ports.0.is_empty() && !ports.0.contains(&0)));
    }
});
