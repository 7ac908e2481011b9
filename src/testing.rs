//! Shared by the property tests.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// Returns the settings for a property test that is quick and always the same.
pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0x6564_6765),
        failure_persistence: None,
        cases: 128,
        ..ProptestConfig::default()
    }
}

/// Chooses the places at which `split` cuts some bytes.
pub(crate) fn cuts() -> impl Strategy<Value = Vec<Index>> {
    proptest::collection::vec(any::<Index>(), 0..40)
}

/// Each cut is followed by a few single bytes, so that headers get split too.
pub(crate) fn split<'a>(bytes: &'a [u8], cuts: &[Index]) -> Vec<&'a [u8]> {
    let starts = cuts.iter().map(|cut| cut.index(bytes.len() + 1)).chain([0, bytes.len()]);
    let mut at: Vec<_> = starts.flat_map(|start| start..=bytes.len().min(start + 14)).collect();
    at.sort_unstable();
    at.dedup();
    at.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect()
}
