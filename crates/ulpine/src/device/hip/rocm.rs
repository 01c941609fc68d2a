//! Finding one installation of ROCm, and what each release has.

use std::ffi::c_int;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{env, fmt};

use crate::device::library::{Found, Wanted, once_found};
use crate::{Error, Result};

/// What differs between releases of ROCm.
pub(crate) struct Release {
    /// Major and minor.
    versions: Range<[u32; 2]>,
    pub hiprtc: &'static str,
    pub comgr: &'static str,
    pub hipblas: &'static str,
    /// Ends the names of hipBLAS's products that take cuBLAS's kinds of argument.
    pub gemm_suffix: &'static str,
    /// Whether hipRTC is known to take the option that leaves out its header.
    pub can_skip_header: bool,
}

const ROCM_6: Release = Release {
    versions: [6, 0]..[6, 3],
    hiprtc: "libhiprtc.so.6",
    comgr: "libamd_comgr.so.2",
    hipblas: "libhipblas.so.2",
    gemm_suffix: "_v2",
    can_skip_header: false,
};

static RELEASES: [Release; 4] = [
    ROCM_6,
    Release { versions: [6, 3]..[6, 4], can_skip_header: true, ..ROCM_6 },
    Release { versions: [6, 4]..[7, 0], comgr: "libamd_comgr.so.3", can_skip_header: true, ..ROCM_6 },
    Release {
        versions: [7, 0]..[8, 0],
        hiprtc: "libhiprtc.so.7",
        comgr: "libamd_comgr.so.3",
        hipblas: "libhipblas.so.3",
        gemm_suffix: "",
        can_skip_header: true,
    },
];

const WANTED: Wanted = Wanted {
    name: "the HIP runtime",
    variable: "ULPINE_HIP",
    // PyTorch's wheel has only the first name, and must win even if it is imported later.
    files: &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"],
    remedy: "install ROCm 6 or 7",
};

/// A release's number, as `hipRuntimeGetVersion` gives it.
#[derive(Clone, Copy)]
pub(crate) struct Version(u32);

impl Version {
    fn major_and_minor(self) -> [u32; 2] {
        [self.0 / 10_000_000, self.0 / 100_000 % 100]
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor] = self.major_and_minor();
        write!(f, "{major}.{minor}.{}", self.0 % 100_000)
    }
}

/// The HIP runtime. Its other libraries are taken from the same folder, so that all are of one release.
pub(crate) struct Rocm {
    pub runtime: Found,
    pub version: Version,
    pub release: &'static Release,
}

impl Rocm {
    /// A failure to find it is not remembered.
    pub(crate) fn get() -> Result<&'static Rocm> {
        static ROCM: OnceLock<Rocm> = OnceLock::new();
        once_found(&ROCM, Rocm::load)
    }

    fn load() -> Result<Rocm> {
        // A second runtime in the process would know nothing of the first one's memory and streams.
        let is_named = env::var_os(WANTED.variable).is_some_and(|path| !path.is_empty());
        let loaded = WANTED.files.iter().filter(|_| !is_named).find_map(|file| Found::loaded(file));
        let mut runtime = loaded.map_or_else(|| WANTED.find(), Ok)?;
        let (function, mut number) = ("hipRuntimeGetVersion", 0);
        // SAFETY: it writes one `int`, which has the size of a `u32`. If it fails, the version 0 is refused below.
        unsafe { runtime.function::<unsafe extern "C" fn(*mut u32) -> c_int>(function)?(&mut number) };
        runtime.path = runtime.file_with(function).unwrap_or(runtime.path);

        let version = Version(number);
        let release = RELEASES.iter().find(|release| release.versions.contains(&version.major_and_minor()));
        let release = release.ok_or_else(|| {
            let (path, variable) = (runtime.path.display(), WANTED.variable);
            Error::Unavailable(format!("{path} is HIP {version}; expected ROCm 6 or 7, which {variable} can name"))
        })?;
        Ok(Rocm { runtime, version, release })
    }

    /// The library `file` from the runtime's folder, where a wheel leaves the version out of its name.
    pub(crate) fn companion(&self, name: &str, file: &str) -> Result<Found> {
        let unversioned = file.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let paths: [PathBuf; 2] = [file, unversioned].map(|file| self.runtime.path.with_file_name(file));
        paths.iter().find_map(|path| Found::open(path).ok()).ok_or_else(|| {
            let (path, version) = (paths[0].display(), self.version);
            Error::Unavailable(format!("{name} ({path}) could not be loaded; install it from ROCm {version}"))
        })
    }
}
