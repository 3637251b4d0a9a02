#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| stallage_fuzz::run(stallage_fuzz::key_path, text));
