//! OpenBLAS, loaded at run time from the system or from beside NumPy.

use std::env;
use std::ffi::{CStr, c_char, c_int};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;
use ulpine::{Error, Result};

use super::peers::HostMatrix;

const VARIABLE: &str = "ULPINE_OPENBLAS";
const LIBRARY: &str = "libopenblas.so.0";

/// `cblas_sgemm` or `cblas_dgemm`, whose sizes have the type `I`.
type Gemm<T, I> = unsafe extern "C" fn(c_int, c_int, c_int, I, I, I, T, *const T, I, *const T, I, T, *mut T, I);

/// The two products of a build with 32-bit or 64-bit sizes. The library is never unloaded, since it owns threads.
pub enum OpenBlas {
    Narrow(Gemm<f32, i32>, Gemm<f64, i32>),
    Wide(Gemm<f32, i64>, Gemm<f64, i64>),
}

/// The copies that the NumPy of the first `python3` on the path brings.
fn bundled_with_numpy() -> Vec<PathBuf> {
    let script = "import importlib.util; print(importlib.util.find_spec('numpy').origin, end='')";
    // Python imports from its working folder, so give it one that holds no modules.
    let output = Command::new("python3").args(["-c", script]).current_dir("/").output();
    let origin = output.ok().and_then(|output| String::from_utf8(output.stdout).ok()).unwrap_or_default();
    let folder = Path::new(&origin).ancestors().nth(2).and_then(|site| site.join("numpy.libs").read_dir().ok());
    let files = folder.into_iter().flatten().flatten();
    let in_wheel = files.filter(|file| file.file_name().to_string_lossy().contains("openblas")).map(|file| file.path());
    // A conda environment keeps it in the `lib` that holds `python3.N/site-packages/numpy`.
    in_wheel.chain(Path::new(&origin).ancestors().nth(4).map(|lib| lib.join(LIBRARY))).collect()
}

impl OpenBlas {
    /// The library, set to use `threads`, and its own account of its version and kernels.
    pub fn load(threads: NonZeroUsize) -> Result<(OpenBlas, String)> {
        let paths = match env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => vec![path.into()],
            None => bundled_with_numpy().into_iter().chain([LIBRARY.into()]).collect(),
        };
        paths.iter().find_map(|path| Self::open(path, threads)).ok_or_else(|| {
            Error::Unavailable(format!(
                "OpenBLAS was not found; run `pip install numpy`, or set {VARIABLE} to its path"
            ))
        })
    }

    fn open(path: &Path, threads: NonZeroUsize) -> Option<(OpenBlas, String)> {
        // SAFETY: the library's initialisers are meant to run, and each type is the one in its cblas.h.
        unsafe {
            let library: &Library = Box::leak(Box::new(Library::new(path).ok()?));
            [("scipy_", "64_"), ("scipy_", ""), ("", "64_"), ("", "")].into_iter().find_map(|(prefix, suffix)| {
                let [config, set_threads, single, double] =
                    ["openblas_get_config", "openblas_set_num_threads", "cblas_sgemm", "cblas_dgemm"]
                        .map(|name| format!("{prefix}{name}{suffix}"));
                let config = library.get::<unsafe extern "C" fn() -> *const c_char>(&config).ok()?();
                let config = CStr::from_ptr(config).to_string_lossy().into_owned();
                library.get::<unsafe extern "C" fn(c_int)>(&set_threads).ok()?(threads.get().try_into().ok()?);
                let products = match config.contains("USE64BITINT") {
                    true => OpenBlas::Wide(*library.get(&single).ok()?, *library.get(&double).ok()?),
                    false => OpenBlas::Narrow(*library.get(&single).ok()?, *library.get(&double).ok()?),
                };
                Some((products, config))
            })
        }
    }

    /// Multiplies the last two matrices into the first.
    ///
    /// # Safety
    /// They fit together and hold `f64` or else `f32`. The first is row-major, writable and separate from the others.
    pub unsafe fn gemm(&self, matrices: [HostMatrix; 3], is_double: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        let called = unsafe {
            match (self, is_double) {
                (OpenBlas::Narrow(gemm, _), false) => call(*gemm, matrices),
                (OpenBlas::Narrow(_, gemm), true) => call(*gemm, matrices),
                (OpenBlas::Wide(gemm, _), false) => call(*gemm, matrices),
                (OpenBlas::Wide(_, gemm), true) => call(*gemm, matrices),
            }
        };
        called.ok_or_else(|| Error::Value("this OpenBLAS takes sizes below 2^31".into()))
    }
}

/// # Safety
/// As for [`OpenBlas::gemm`], with elements of type `T`.
unsafe fn call<T: From<f32>, I: TryFrom<usize>>(gemm: Gemm<T, I>, [out, a, b]: [HostMatrix; 3]) -> Option<()> {
    const ROW_MAJOR: c_int = 101;
    const PLAIN: c_int = 111;
    const TRANSPOSED: c_int = 112;
    let [(a_op, lda), (b_op, ldb)] = [a, b].map(|HostMatrix { shape, strides, .. }| match strides {
        [_, 1] => (PLAIN, shape[1]),
        _ => (TRANSPOSED, shape[0]),
    });
    let ([m, n], k) = (out.shape, a.shape[1]);
    let [m, n, k, lda, ldb, ldc] = [m, n, k, lda, ldb, n].map(|size| I::try_from(size).ok());
    let (a, b, out) = (a.address as *const T, b.address as *const T, out.address as *mut T);
    // SAFETY: the caller's promise.
    unsafe { gemm(ROW_MAJOR, a_op, b_op, m?, n?, k?, 1f32.into(), a, lda?, b, ldb?, 0f32.into(), out, ldc?) };
    Some(())
}
