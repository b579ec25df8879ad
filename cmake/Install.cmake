# The `rondo` program, librondo, the public headers, the docs and examples, and what
# find_package(Rondo) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The program holds the library's code itself, so no installed file refers to another, and the tree
# can be moved. Both remember where libraries outside the system's folders were, such as CUDA's.
set_target_properties(rondo rondo_shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS rondo)
install(TARGETS rondo_shared EXPORT Rondo INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(RONDO_MPI)
  install(TARGETS rondo_mpi DESTINATION ${CMAKE_INSTALL_LIBDIR}/rondo)
endif()
if(RONDO_ARROW)
  install(TARGETS rondo_parquet DESTINATION ${CMAKE_INSTALL_LIBDIR}/rondo)
endif()
if(RONDO_ARROW AND arrow_files)  # no package of the system has these
  install(FILES ${arrow_files} DESTINATION ${CMAKE_INSTALL_LIBDIR}/rondo)
  install(DIRECTORY ${RONDO_ARROW_ROOT}/licenses/ OPTIONAL
          DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/rondo/arrow)
endif()

get_property(public_headers GLOBAL PROPERTY RONDO_PUBLIC_HEADERS)
foreach(header IN LISTS public_headers)
  get_filename_component(folder ${header} DIRECTORY)
  install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/rondo/${folder})
endforeach()

# Laid out as in the checkout, so that the pages' links hold.
set(doc_folder ${CMAKE_INSTALL_DATAROOTDIR}/doc/rondo)
install(FILES LICENSE README.md DESTINATION ${doc_folder})
install(DIRECTORY docs DESTINATION ${doc_folder})
install(DIRECTORY tools/examples DESTINATION ${doc_folder}/tools PATTERN __pycache__ EXCLUDE)

# No dependency shows in the headers, so the package is its target and nothing else.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Rondo)
install(EXPORT Rondo NAMESPACE Rondo:: FILE RondoTargets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(RondoConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/RondoConfig.cmake ${PROJECT_BINARY_DIR}/RondoConfigVersion.cmake
        DESTINATION ${package_folder})
