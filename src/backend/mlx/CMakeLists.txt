# MLX's own CMake package names the Xcode folder of the machine that built it.
find_path(MLX_INCLUDE_DIR mlx/mlx.h PATH_SUFFIXES mlx/mlx/include REQUIRED)
find_library(MLX_LIBRARY mlx PATH_SUFFIXES mlx/mlx/lib REQUIRED)

treadle_library(mlx treadle_cpu ${MLX_LIBRARY})
target_include_directories(treadle_mlx SYSTEM PRIVATE ${MLX_INCLUDE_DIR})
